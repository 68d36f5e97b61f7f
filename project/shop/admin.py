from django.contrib import admin

from project.shop.models import Customer, Order, Product

admin.site.register(Product, list_display=["name", "sku", "category", "price", "stock"])
admin.site.register(Customer, list_display=["name", "email", "city"])
admin.site.register(Order, list_display=["__str__", "customer", "status", "placed_at"])

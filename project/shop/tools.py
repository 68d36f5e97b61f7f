import csv
import time
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated

from django.db.models import F, Q, Sum
from django.http import HttpResponse
from django.utils import timezone
from pydantic import AliasPath, BaseModel, Field

from mcp_tools import Context, Hint, ToolError, prompt, resource, tool
from mcp_tools.drf import register_model, register_viewset
from mcp_tools.modeladmin import register_admin
from project.shop.api import ProductViewSet
from project.shop.models import Customer, Line, Order, Product

register_viewset(ProductViewSet, actions=["list", "retrieve", "partial_update"])
register_model(Customer, fields=["name", "email", "city"])
register_admin(models=[Order, Product, Customer])


class LineSummary(BaseModel):
    product: str = Field(validation_alias=AliasPath("product", "name"))
    quantity: int
    price: Decimal


class OrderSummary(BaseModel):
    id: int
    customer: str = Field(validation_alias=AliasPath("customer", "name"))
    status: Order.Status
    placed_at: datetime
    total: Decimal
    lines: list[LineSummary]


@tool(annotations=Hint.READ_ONLY | ~Hint.OPEN_WORLD, permission="shop.view_order")
def find_orders(
    customer: str,
    status: Order.Status | None = None,
    limit: Annotated[int, Field(ge=1, le=100)] = 10,
) -> list[OrderSummary]:
    """Find a customer's orders, newest first.

    Args:
        customer: Part of their name or email address.
        status: Only orders in this state.
        limit: How many to return.
    """
    orders = Order.objects.select_related("customer").prefetch_related("lines__product")
    orders = orders.filter(
        Q(customer__name__icontains=customer) | Q(customer__email__icontains=customer)
    )
    if status:
        orders = orders.filter(status=status)
    return orders[:limit]  # type: ignore[return-value]  # Read through OrderSummary's fields.


class Item(BaseModel):
    sku: str
    quantity: int = Field(1, ge=1, le=500)


class NewOrder(BaseModel):
    email: str = Field(description="The customer's email address.")
    items: list[Item] = Field(min_length=1, description="What to order.")


@tool(annotations=~Hint.DESTRUCTIVE | ~Hint.OPEN_WORLD, permission="shop.add_order")
def place_order(args: NewOrder) -> OrderSummary:
    """Place an order for an existing customer, and take it from stock."""
    order = Order.objects.create(customer=Customer.objects.get(email__iexact=args.email))
    for item in args.items:
        product = Product.objects.select_for_update().get(sku=item.sku)
        if product.stock < item.quantity:  # The lines written so far roll back.
            raise ToolError(f"Only {product.stock} of {product.name} are in stock.")
        product.stock -= item.quantity
        product.save()
        order.lines.create(product=product, quantity=item.quantity, price=product.price)
    return order  # type: ignore[return-value]


@tool(annotations=Hint.DESTRUCTIVE | ~Hint.OPEN_WORLD, permission="shop.refund_order")
def refund_order(order_id: int, ctx: Context) -> str:
    """Refund an order in full, once the user agrees.

    Args:
        order_id: As find_orders gives it.
    """
    order = Order.objects.select_for_update().get(pk=order_id)
    if order.status == Order.Status.REFUNDED:
        raise ToolError(f"{order} was already refunded.")
    if not ctx.ask(f"Refund €{order.total} to {order.customer} for order {order.pk}?").accepted:
        raise ToolError("The user kept the order.")
    order.status = Order.Status.REFUNDED
    order.save()
    return f"Refunded €{order.total} to {order.customer}."


@tool(annotations=Hint.READ_ONLY | ~Hint.OPEN_WORLD, permission="shop.view_order", streaming=True)
def report_sales(ctx: Context, weeks: Annotated[int, Field(ge=1, le=26)] = 4) -> dict[str, Decimal]:
    """Total the sales of each recent week, by the day it began. This takes a while.

    Args:
        weeks: How far back to go.
    """
    sold, totals = Line.objects.exclude(order__status=Order.Status.REFUNDED), {}
    for week in range(weeks):
        end = timezone.now() - timedelta(weeks=week)
        start = end - timedelta(weeks=1)
        lines = sold.filter(order__placed_at__range=(start, end))
        total = lines.aggregate(total=Sum(F("price") * F("quantity"), default=Decimal()))["total"]
        totals[str(start.date())] = round(total, 2)
        ctx.progress(week + 1, weeks, f"Week of {start.date()}")
        if ctx.cancelled:
            break
        time.sleep(0.4)  # The shop is too small to be slow, and there is progress to show.
    return totals


@tool(annotations=Hint.READ_ONLY | ~Hint.OPEN_WORLD, permission="shop.view_order", background=True)
def export_orders(ctx: Context, status: Order.Status | None = None) -> HttpResponse:
    """Export orders as a CSV file. This runs in the background.

    Args:
        status: Only orders in this state.
    """
    orders = Order.objects.prefetch_related("lines")
    if status:
        orders = orders.filter(status=status)
    disposition = {"Content-Disposition": 'attachment; filename="orders.csv"'}
    response = HttpResponse(content_type="text/csv", headers=disposition)
    writer = csv.writer(response)
    writer.writerow(["order", "customer", "placed", "status", "total"])
    for done, order in enumerate(orders, 1):
        placed = order.placed_at.date()
        writer.writerow([order.pk, order.customer_id, placed, order.status, order.total])
        ctx.progress(done, len(orders), "Exporting orders")
        if ctx.cancelled:
            break
        time.sleep(12 / max(len(orders), 60))  # As above: long enough to watch in the admin.
    return response


@tool(
    annotations=Hint.DESTRUCTIVE | ~Hint.OPEN_WORLD,
    permission="shop.change_product",
    approval="shop.change_product",
    rehearse=True,
)
def change_prices(
    category: Product.Category, percent: Annotated[Decimal, Field(ge=-90, le=100)]
) -> dict[str, Decimal]:
    """Change the price of every product in a category, once someone else approves.

    Args:
        category: Which shelf to reprice.
        percent: How much to add. A negative number lowers the prices.
    """
    products = Product.objects.select_for_update().filter(category=category)
    for product in products:
        product.price = round(product.price * (100 + percent) / 100, 2)
        product.full_clean()
        product.save(update_fields=["price"])
    return {product.sku: product.price for product in products}


@resource("shop://products/{sku}", permission="shop.view_product", mime_type="text/markdown")
def product_sheet(sku: str) -> str:
    """One product's price and stock."""
    product = Product.objects.get(sku=sku)
    return f"# {product.name}\n\n€{product.price}, with {product.stock} in stock."


@prompt
def plan_restock(category: Product.Category) -> str:
    """Work out what to reorder.

    Args:
        category: Which shelf to look at.
    """
    return (
        f"List the {category.label.lower()} products, check recent sales, and say what to reorder."
    )

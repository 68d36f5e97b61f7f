import io
import random
import secrets
from datetime import timedelta
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.core.management.base import BaseCommand, CommandParser
from django.db import transaction
from django.utils import timezone

from project.shop.models import Customer, Line, Order, Product

PRODUCTS = [
    ("espresso-250", "Espresso blend, 250 g", "coffee", "8.90"),
    ("filter-250", "Filter roast, 250 g", "coffee", "9.50"),
    ("decaf-250", "Decaf, 250 g", "coffee", "9.90"),
    ("house-1000", "House blend, 1 kg", "coffee", "27.00"),
    ("assam-100", "Assam, 100 g", "tea", "5.40"),
    ("sencha-100", "Sencha, 100 g", "tea", "7.80"),
    ("rooibos-100", "Rooibos, 100 g", "tea", "4.60"),
    ("oolong-50", "Oolong, 50 g", "tea", "6.90"),
    ("dripper", "Ceramic dripper", "gear", "21.00"),
    ("grinder", "Hand grinder", "gear", "54.00"),
    ("papers-100", "Filter papers, 100", "gear", "4.20"),
    ("teapot", "Glass teapot", "gear", "24.50"),
]
CUSTOMERS = [
    ("Harbour Café", "harbour@example.com", "Porto"),
    ("Station Kiosk", "kiosk@example.com", "Ghent"),
    ("Old Town Bakery", "bakery@example.com", "Tallinn"),
    ("Riverside Hostel", "hostel@example.com", "Ljubljana"),
    ("Library Canteen", "canteen@example.com", "Aarhus"),
]
# The other customers are named for one of each of these.
PLACES = ["Abbey", "Bridge", "Castle", "Garden", "Hill", "Lake", "Market", "Mill", "Park", "Quay"]
TRADES = ["Bistro", "Books", "Deli", "Gallery", "Grocer", "Hotel", "Studio", "Tearoom", "Theatre"]
HOURS = 2 * 365 * 24


class Command(BaseCommand):
    help = "Stock an empty shop, and print how to sign in and connect."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", type=int, default=8000)
        parser.add_argument("--orders", type=int, default=2_000, help="How many, over two years.")

    def handle(self, *args: Any, port: int, orders: int, **options: Any) -> None:
        saved = settings.DATA_DIR / "credentials"
        if not (saved.exists() and User.objects.filter(username="admin").exists()):
            saved.write_text("\n".join(self._make_admin()))
        second = settings.DATA_DIR / "manager-password"
        if not (second.exists() and User.objects.filter(username="manager").exists()):
            second.write_text(self._make_manager())
        if not Product.objects.exists():
            self._stock_the_shop(orders)
        password, token = saved.read_text().split()
        site = f"http://127.0.0.1:{port}"
        self.stdout.write(f"\nShop:   {site}/\nAdmin:  {site}/admin/  (admin / {password})")
        self.stdout.write(f"Token:  {token}")
        self.stdout.write(f"\nTo approve admin's price changes: manager / {second.read_text()}")
        self.stdout.write("\nConnect Claude Code:\n")
        call_command(
            "mcp", "config", "claude-code", "--url", site, "--token", token, stdout=self.stdout
        )
        self.stdout.write("")

    def _make_admin(self) -> tuple[str, str]:
        admin, _ = User.objects.get_or_create(username="admin", is_staff=True, is_superuser=True)
        admin.set_password(password := secrets.token_urlsafe(12))
        admin.save()
        call_command("mcp", "token", "admin", "--name", "Demo", stdout=(token := io.StringIO()))
        return password, token.getvalue().strip()

    def _make_manager(self) -> str:
        """Nobody may approve their own call, so the shop needs a second person."""
        manager, _ = User.objects.get_or_create(username="manager", is_staff=True)
        manager.set_password(password := secrets.token_urlsafe(12))
        manager.save()
        manager.user_permissions.add(
            Permission.objects.get_by_natural_key("change_product", "shop", "product")
        )
        return password

    @transaction.atomic
    def _stock_the_shop(self, count: int) -> None:
        dice = random.Random(1)
        products = [
            Product.objects.create(
                sku=sku, name=name, category=kind, price=Decimal(price), stock=dice.randint(0, 60)
            )
            for sku, name, kind, price in PRODUCTS
        ]
        customers = _customers(count // 20, dice)
        # Some have stopped ordering, so that there is something to find out.
        left = {each: dice.choice([0, 0, 0, dice.randrange(HOURS // 2)]) for each in customers[5:]}
        now, span = timezone.now(), min(HOURS, 24 * count)
        orders = Order.objects.bulk_create(
            Order(
                customer=dice.choice([each for each in customers if left.get(each, 0) <= hours]),
                status=_status(hours, number),
                placed_at=now - timedelta(hours=hours, minutes=dice.randrange(60)),
            )
            for number, hours in enumerate(sorted(dice.choices(range(span), k=count))[::-1], 1)
        )
        Line.objects.bulk_create(
            Line(order=order, product=product, quantity=dice.randint(1, 6), price=product.price)
            for order in orders
            for product in dice.sample(products, dice.randint(1, 3))
        )


def _customers(count: int, dice: random.Random) -> list[Customer]:
    cities = [city for _, _, city in CUSTOMERS]
    others = [
        (f"{place} {trade}", f"{place}.{trade}@example.com".lower(), dice.choice(cities))
        for trade in TRADES
        for place in PLACES
    ]
    rows = CUSTOMERS + others[: max(0, count - len(CUSTOMERS))]
    return Customer.objects.bulk_create(Customer(name=n, email=e, city=c) for n, e, c in rows)


def _status(hours_ago: int, number: int) -> str:
    if hours_ago <= 72:
        return Order.Status.PAID
    return Order.Status.SHIPPED if number % 70 else Order.Status.REFUNDED

"""Create django-mcpz's table, and print a token for the host project's user."""

import django
from django.core.management import call_command


def main() -> None:
    from django.contrib.auth.models import User
    from django_mcpz.bearer_tokens.models import Token  # type: ignore[import-not-found]

    call_command("migrate", verbosity=0)
    _, secret = Token.create(name="benchmark", user=User.objects.get(username="agent"))
    print(secret)


if __name__ == "__main__":
    django.setup()
    main()

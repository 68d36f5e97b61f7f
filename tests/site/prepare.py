"""Creates the tables and two members, and prints their tokens."""

import json

import django
from django.core.management import call_command

if __name__ == "__main__":
    django.setup()
    from mcp_tools.models import AccessToken
    from tests.site.desk.models import Member

    call_command("migrate", verbosity=0)
    members = {"boss": Member.objects.make("boss", is_superuser=True, is_staff=True)}
    members["clerk"] = Member.objects.make("clerk")
    print(json.dumps({name: AccessToken.objects.issue(m, name)[1] for name, m in members.items()}))

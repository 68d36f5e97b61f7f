"""Creates two members, and prints their tokens."""

import json

import django

if __name__ == "__main__":
    django.setup()
    from mcp_tools.models import AccessToken
    from tests.site.desk.models import Member

    members = {"boss": Member.objects.make("boss", is_superuser=True, is_staff=True)}
    members["clerk"] = Member.objects.make("clerk")
    print(json.dumps({name: AccessToken.objects.issue(m, name)[1] for name, m in members.items()}))

"""A site of plain views, with the habits of real ones."""

import threading
from functools import partial

from django import forms
from django.conf.urls.i18n import i18n_patterns
from django.contrib import messages
from django.contrib.auth import login
from django.contrib.auth.decorators import login_required
from django.contrib.auth.views import LoginView
from django.core.mail import EmailMessage
from django.db import connection
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.template import engines
from django.template.response import TemplateResponse
from django.urls import include, path
from django.views.decorators.cache import cache_page
from django.views.decorators.vary import vary_on_cookie

from tests.site import urls
from tests.site.desk.models import Member, Note, Ticket

TicketForm = forms.modelform_factory(Ticket, fields=["title", "priority", "closed", "attachment"])
Notes = forms.modelformset_factory(Note, fields=["text"], extra=0, can_delete=True)
POST = '<form method="post" enctype="multipart/form-data">{% csrf_token %}'
NAVIGATION = '<nav><a href="/notes/">Notes</a><form><input name="q"></form></nav>'

mailers = []


def page(request, main, status=200, **context):
    template = engines["django"].from_string(f"<title>Desk</title>{NAVIGATION}<main>{main}</main>")
    return TemplateResponse(request, template, context, status=status)


@login_required
def tickets(request):
    found = Ticket.objects.filter(team=request.user.team, title__contains=request.GET.get("q", ""))
    rows = (
        '{% for each in found %}<tr><td>{{ each.title }}</td><td><a href="{{ each.pk }}/">'
        '<i class="fa fa-pencil"></i></a><form method="post" action="close/">{% csrf_token %}'
        '<input type="hidden" name="id" value="{{ each.pk }}"><button>Close</button></form>'
        "</td></tr>{% endfor %}"
    )
    search = '<form><input name="q"><button>Find</button></form>'
    return page(request, f"{search}<table>{rows}</table>", found=found.filter(closed=False))


def close(request):
    Ticket.objects.filter(pk=request.POST["id"]).update(closed=True)
    return redirect("/tickets/")


@login_required
def edit(request, pk):
    """The query says how it refuses."""
    ticket = get_object_or_404(Ticket, pk=pk, team=request.user.team)
    form = TicketForm(request.POST or None, request.FILES or None, instance=ticket)
    if form.is_valid():
        messages.success(request, f"Saved {form.save().title}.")
        return redirect(request.GET.get("next", "/tickets/"))
    status = int(request.GET.get("status", 200)) if form.is_bound else 200
    if status == 302:
        return redirect("/tickets/")
    return page(request, POST + "{{ form }}<button>Save</button></form>", status, form=form)


def notes(request):
    formset = Notes(request.POST or None, queryset=Note.objects.order_by("pk"))
    if formset.is_valid():
        formset.save()
        return redirect("/notes/")
    rows = "{{ formset }}<template>{{ formset.empty_form }}</template>"
    return page(request, f"{POST}{rows}<button>Save</button></form>", formset=formset)


def by_hand(request):
    """With no Django form. Its text says what it is to do."""
    error = ""
    match request.POST.get("text"):
        case "redirect":
            return redirect("/tickets/")
        case "complain":
            Note.objects.create(text="Half done")
            messages.error(request, "Not today.")
            return redirect("/tickets/")
        case "mark":
            error = '<p class="alert-danger">Too short.</p>'
        case "answer":
            error = "<p>It comes to 12.</p>" + "<p>A long line of an answer.</p>" * 1_000
        case "save":
            Note.objects.create(text="Saved")
            return redirect("/tickets/")
        case "warn":
            Note.objects.create(text="warn")
            messages.warning(request, "Could not send it.")
            return redirect("/tickets/")
        case "Over the limit" | " As Typed " as text:
            Note.objects.create(text="One more try" if "limit" in text else text.strip().lower())
        case "copied":
            Note.objects.create(text=dict(request.POST)["text"][0])
        case "raw":
            with connection.cursor() as cursor:
                cursor.execute("UPDATE desk_ticket SET title = 'raw'")
        case "save and go on":
            request.session["text"] = Note.objects.create(text="Saved").text
            return redirect("/finish/")
        case "blank":
            return HttpResponse()
        case "sign in":
            request.session["next"] = request.path
            return redirect("/login/")
        case "log":
            Note.objects.create(text="Tried")
            return page(request, f'{POST}<p class="invalid-feedback">Taken.</p></form>')
        case "cookie":
            response = redirect("/tickets/")
            response.set_cookie("theme", "dark")
            return response
        case "search":
            return redirect("/tickets/?text=search")
        case "later" | "later refused":
            request.session["text"] = request.POST["text"]
            return redirect("/finish/")
        case "export":
            return HttpResponse("a,b\n", content_type="text/csv")
    return page(request, f'{error}{POST}<input name="text"><input name="unread"></form>')


def finish(request):
    Note.objects.create(text=(text := request.session.pop("text")))
    if "refused" in text:
        messages.error(request, "Declined.")
    return redirect("/tickets/")


class WeightForm(forms.Form):
    weight = forms.DecimalField(localize=True)


def weigh(request):
    if (form := WeightForm(request.POST or None)).is_valid():
        Note.objects.create(text=form.cleaned_data["weight"])
    return page(request, POST + "{{ form }}</form>", form=form)


def cart(request):
    """As a shop does, it makes a visitor's row at the first sight of them."""
    if "cart" not in request.session:
        request.session["cart"] = Note.objects.create(text="Empty").pk
    note = Note.objects.get(pk=request.session["cart"])
    request.session["visited"] = "yes"
    if request.POST:
        note.text = request.POST["text"]
        note.save()
    return page(request, f'{note.text}{POST}<input name="text"></form>')


def wizard(request):
    if "first" in request.POST:
        request.session["first"] = request.POST["first"]
        return page(request, f'{POST}<input name="second"><button>Finish</button></form>')
    if "second" in request.POST:
        Note.objects.create(text=f"{request.session.pop('first')} {request.POST['second']}")
        return redirect("/notes/")
    return page(request, f'{POST}<input name="first"><button>Next</button></form>')


def once(request):
    """Each showing has a nonce, and only the latest is good."""
    if request.POST and request.POST["nonce"] == str(request.session["nonce"]):
        Note.objects.create(text="Once")
        return redirect("/notes/")
    nonce = request.session["nonce"] = request.session.get("nonce", 0) + 1
    return page(request, f'{POST}<input type="hidden" name="nonce" value="{nonce}"></form>')


def shown(request):
    """Whatever template a test has given it."""
    return HttpResponse(engines["django"].from_string(shown.html).render({}, request))


def meddle(request):
    if "write" in request.GET:
        Ticket.objects.update(title="Read")
    if "become" in request.GET:
        login(request, Member.objects.get(email__startswith=request.GET["become"]))
    message = EmailMessage("Opened", to=["ada@example.com"])
    mailers.append(threading.Thread(target=message.send))
    if "late" not in request.GET:
        mailers[-1].start()
        mailers[-1].join()
    return page(request, "{{ request.user.email }} {{ request.session.items|safe }}")


def purge(request):
    Note.objects.all().delete()
    EmailMessage("Purged", to=["ada@example.com"]).send()
    return page(request, "Purged")


def download(request, pk):
    return FileResponse(Ticket.objects.get(pk=pk).attachment.open(), as_attachment=True)


@cache_page(60)
@vary_on_cookie
def cached(request):
    return HttpResponse(f"<p>For {request.user}")


def require_sudo(view):
    def wrapper(request):
        return view(request)

    wrapper.__wrapped__ = view
    return wrapper


desk = [
    path("", lambda request: redirect("/tickets/"), name="home"),
    path("tickets/", tickets, name="tickets"),
    path("tickets/close/", close, name="close"),
    path("tickets/<int:pk>/", edit, name="edit"),
    path("tickets/<int:pk>/file/", download, name="file"),
    path("notes/", notes, name="notes"),
    path("by-hand/", by_hand, name="by-hand"),
    path("finish/", finish, name="finish"),
    path("weigh/", weigh, name="weigh"),
    path("cart/", cart, name="cart"),
    path("games/tokens/", lambda request: HttpResponse("Top hat"), name="tokens"),
    path("wizard/", wizard, name="wizard"),
    path("once/", once, name="once"),
    path("shown/", shown, name="shown"),
    path("meddle/", meddle, name="meddle"),
    path("purge/", purge, name="purge"),
    path("cached/", cached, name="cached"),
    path("stream/", lambda request: StreamingHttpResponse(["<p>One", " two"])),
    path("go/", lambda request: redirect(request.GET["to"]), name="go"),
    path("safe/", lambda request: HttpResponse("47x11"), name="safe"),
    path("account/api-keys/", lambda request: HttpResponse("47x11"), name="keys"),
    path("enter/", login_required(partial(LoginView.as_view())), name="enter"),
    path("account/close/", require_sudo(lambda request: HttpResponse("47x11")), name="leave"),
]
urlpatterns = [
    path("", include((desk, "desk"))),
    *i18n_patterns(path("memo/", notes, name="memo")),
    *urls.urlpatterns,
]

"""Which URLs are taken, what the libraries make of them, and what is said about the others."""

import sys
import traceback
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ensemble.exceptions import Refused
from ensemble.mirrors.address import KINDS, from_environment, parse
from ensemble.model.job import MIRROR_VARIABLES
from tests.support.servers import MARK, library

RABBIT, MONGO = KINDS["rabbitmq"], KINDS["mongodb"]
PASSWORDS = st.text(st.characters(codec="utf-8"), min_size=1)


@pytest.fixture(autouse=True, scope="module")
def _libraries():
    library("pika")
    library("pymongo")


def passwords_read(written):
    rabbit, mongo = (parse(k, f"{k.schemes[0]}://me:{written}@127.0.0.1:1/x").url for k in (RABBIT, MONGO))
    return {
        library("pika").URLParameters(rabbit).credentials.password,
        library("pymongo").uri_parser.parse_uri(mongo)["password"],
    }


def test_every_mirrors_variable_is_kept_from_jobs():
    assert {kind.variable for kind in KINDS.values()} == set(MIRROR_VARIABLES)


@given(PASSWORDS)
def test_any_password_arrives_if_it_is_percent_encoded(password):
    assert passwords_read(quote(password, safe="")) == {password}


@given(
    st.text("ab@: +$&=[]'\"\\;,!ü%", min_size=1).filter(lambda text: "%a" not in text and "%b" not in text)
)
def test_most_passwords_arrive_as_they_are_written(password):
    assert passwords_read(password) == {password}


@pytest.mark.parametrize(
    ("kind", "url", "remedy"),
    [
        (RABBIT, f"me:{MARK}@127.0.0.1", "must begin with amqp://"),
        (RABBIT, f"mongodb://me:{MARK}@127.0.0.1", "must begin with amqp://"),
        (RABBIT, f"amqp://me:{MARK}", "host or its port"),
        (RABBIT, f"amqp://me:{MARK}@", "host or its port"),
        (RABBIT, f"amqp://me:{MARK}@127.0.0.1:99999", "host or its port"),
        (RABBIT, f"amqp://me:12/{MARK}@127.0.0.1", "%2F"),
        (RABBIT, f"amqp://me:x@{MARK}/y@127.0.0.1", "%2F"),
        (RABBIT, f"amqp://me:{MARK}#@127.0.0.1", "%23"),
        (RABBIT, f"amqp://me:{MARK}\nx@127.0.0.1", "control character"),
        (RABBIT, f"amqp://me:{MARK}\udcff@127.0.0.1", "not UTF-8"),
        (RABBIT, f"amqp://me:{MARK}@127.0.0.1//", "%2F"),
        (RABBIT, f"amqp://me:x@127.0.0.1?heartbeat={MARK}", "the option heartbeat"),
        (RABBIT, f"amqp://me:x@127.0.0.1?a={MARK}&b=1", "the options after"),
        (MONGO, f"mongodb://me:{MARK}?@127.0.0.1", "%3F"),
        (MONGO, f"mongodb://:{MARK}@127.0.0.1", "user, host or path"),
        (MONGO, f"mongodb://me:{MARK}@127.0.0.1/a$b", "user, host or path"),
        (MONGO, f"mongodb://me:{MARK}@127.0.0.1/db?tls=false&authSorce=admin", "the option authSorce"),
        (MONGO, f"mongodb://me:{MARK}@127.0.0.1/db?w=0", "the option w"),
        (MONGO, f"mongodb+srv://me:{MARK}@localhost:1/db", "user, host or path"),
    ],
)
def test_a_refusal_names_the_remedy_and_not_the_password(monkeypatch, kind, url, remedy):
    monkeypatch.setenv(kind.variable, url)
    with pytest.raises(Refused) as refusal:
        from_environment()
    assert kind.variable in str(refusal.value) and remedy in str(refusal.value)
    assert MARK not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    ("kind", "url", "label"),
    [
        (RABBIT, "amqp://localhost", "RabbitMQ at localhost"),
        (RABBIT, f" AMQPS://me:{MARK}@[::1]:5671/%2F?heartbeat=5\n", "RabbitMQ at [::1]:5671"),
        (MONGO, "mongodb://127.0.0.1:1,127.0.0.2:2?replicaSet=r", "MongoDB at 127.0.0.1:1,127.0.0.2:2"),
        (MONGO, f"mongodb+srv://me:{MARK}@localhost/lab?srvMaxHosts=2&w=majority", "MongoDB at localhost"),
    ],
)
def test_usual_urls_are_taken_without_asking_a_server(monkeypatch, kind, url, label):
    monkeypatch.setenv(kind.variable, url)
    (address,) = from_environment()
    assert address.label == label
    assert MARK not in repr(address)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_missing_library_is_named(monkeypatch, kind):
    monkeypatch.setitem(sys.modules, kind.library, None)
    monkeypatch.setenv(kind.variable, f"{kind.schemes[0]}://127.0.0.1")
    with pytest.raises(Refused, match=f"pip install {kind.library}"):
        from_environment()


@given(PASSWORDS)
def test_an_error_that_quotes_the_password_is_reduced_to_its_type(password):
    address = parse(MONGO, f"mongodb://me:{quote(password, safe='')}@127.0.0.1")
    for text in (address.url, f"bad {password}", repr(password), repr(password.encode())):
        assert address.explain(ValueError(), text) == "ValueError"


def test_secrets_in_options_are_guarded_too_and_other_errors_are_shown():
    address = parse(MONGO, f"mongodb://127.0.0.1/?tlsCertificateKeyFilePassword={MARK}%21")
    assert address.explain(ValueError(), f"cannot use {MARK}!") == "ValueError"
    assert address.explain(OSError(), "No route\nto host.") == "No route to host"


def test_a_cursor_belongs_to_a_destination_and_not_to_a_login():
    def key(rest):
        return parse(MONGO, f"mongodb://{rest}").key

    assert key("a:b@localhost/lab") == key("c:d@localhost/lab?w=2")
    assert len({key("localhost/lab"), key("localhost/other"), key("localhost:2/lab")}) == 3

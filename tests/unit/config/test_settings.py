import pytest
from click.testing import CliRunner

from nextpick.cli.main import nextpick
from nextpick.config.settings import Duration, load_settings
from nextpick.errors import UsageError

OAUTH_SETTINGS = {"security_protocol": "SASL_SSL", "sasl_mechanism": "OAUTHBEARER"}


@pytest.fixture(autouse=True)
def settings_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "nextpick.toml"


def test_precedence_is_flag_then_environment_then_file(settings_path, monkeypatch):
    settings_path.write_text('count = 5\nprefix = "file"\nseed = 3\n[feeds.next]\nexclude = "seen"')
    monkeypatch.setenv("NEXTPICK_COUNT", "6")
    monkeypatch.setenv("NEXTPICK_PREFIX", "007")
    settings = load_settings({"count": "7", "seed": None})
    assert (settings.count, settings.prefix, settings.seed, settings.get_feed("next").exclude) == (7, "007", 3, "seen")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("cuont = 5", "'cuont' in nextpick.toml. Is it 'count'"),
        ("count = 0", "count"),
        ('session_timeout = "soon"', "duration"),
        ("[feeds.next]\nmodle = []", "modle"),
        ("[feeds.next]\n[feeds.similar]\nrules = { at_most = 3 }", "feed similar: .*rules.at_most"),
        ("count =", "not valid TOML"),
    ],
)
def test_invalid_file_error_names_cause(settings_path, text, expected_message):
    settings_path.write_text(text)
    with pytest.raises(UsageError, match=expected_message):
        load_settings()


def test_kubernetes_service_variables_are_ignored(monkeypatch):
    monkeypatch.setenv("NEXTPICK_WORKER_SERVICE_HOST", "x")
    monkeypatch.setenv("NEXTPICK_PORT_8080_TCP_ADDR", "x")
    assert load_settings().count == 20


def test_unknown_variable_is_rejected(monkeypatch):
    monkeypatch.setenv("NEXTPICK_BROKER", "x")
    with pytest.raises(UsageError, match="Is it 'brokers'"):
        load_settings()


@pytest.mark.parametrize(("text", "expected_seconds"), [("30m", 1800), ("1.5h", 5400), (90, 90), ("2w", 1209600)])
def test_duration_formats(text, expected_seconds):
    assert Duration.parse(text) == expected_seconds


@pytest.fixture
def password_file(settings_path):
    settings_path.with_name("password").write_text("from a file \n")
    settings_path.write_text('security_protocol = "SASL_SSL"\nsasl_username = "u"\nsasl_password_file = "password"')


def test_secret_is_read_from_file(password_file):
    assert load_settings().sasl_password == "from a file "


def test_secret_variable_overrides_secret_file(password_file, monkeypatch):
    monkeypatch.setenv("NEXTPICK_SASL_PASSWORD", "hunter2")
    assert load_settings().sasl_password == "hunter2"


def test_secrets_are_redacted(password_file):
    settings = load_settings({"sasl_password": "hunter2", "http_token": "hunter2"})
    assert settings.sasl_password == settings.http_token == "hunter2"
    assert "hunter2" not in f"{settings} {settings!r}"


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ({"sasl_username": "u", "sasl_password": "hunter2"}, "security_protocol is PLAINTEXT"),
        ({"ssl_ca_file": "ca.pem"}, "security_protocol is PLAINTEXT"),
        ({"security_protocol": "SASL_SSL", "sasl_username": "u"}, "needs sasl_username, and"),
        ({"sasl_password_file": "hunter2"}, "Cannot read the sasl_password_file"),
        ({"http_token": "hunter2", "http_token_file": "x"}, "Keep one"),
        (OAUTH_SETTINGS, "needs either sasl_oauth_token_file, or"),
        (OAUTH_SETTINGS | {"sasl_oauth_token_file": "token", "sasl_password": "hunter2"}, "sasl_password is set, but"),
        (OAUTH_SETTINGS | {"sasl_oauth_token_url": "http://login.test/token"}, "sasl_oauth_token_url"),
        (OAUTH_SETTINGS | {"sasl_mechanism": "AWS_MSK_IAM"}, "needs aws_region"),
        ({"sasl_mechanism": "OAUTHBEARER"}, "security_protocol is PLAINTEXT"),
        ({"format": "avro"}, "registry_url"),
        ({"registry_url": "https://u:hunter2@127.0.0.1"}, "registry_url"),
        ({"mapping": {"fields": {"item": "sku"}}}, "Cannot map 'item'"),
    ],
)
def test_inconsistent_settings_are_rejected_without_exposing_secret(flags, expected_message):
    with pytest.raises(UsageError, match=expected_message) as failure:
        load_settings(flags)
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize("flag", ["--http-token", "--sasl-password", "--ssl-key-password", "--registry-password"])
def test_secret_has_no_flag(flag):
    for arguments in ["worker", flag, "hunter2", "--help"], [f"{flag}=hunter2", "worker", "--help"]:
        result = CliRunner().invoke(nextpick, arguments)
        assert result.exit_code == 2 and f"{flag}-file" in result.output
        assert "hunter2" not in result.output


def test_url_with_password_is_rejected_as_flag():
    error = CliRunner().invoke(nextpick, ["topics", "--store", "sftp://user:hunter2@127.0.0.1/store"]).exception
    assert isinstance(error, UsageError) and "NEXTPICK_STORE" in str(error)
    assert "hunter2" not in str(error)

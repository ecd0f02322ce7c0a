import pytest

from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Secret
from tests.support.processes import run_cli

SECRET = "correct-horse-battery"
PAGER = '[alerts.pagerduty.On-Call]\nrouting_key = { file = "/run/key" }\n'


@pytest.fixture
def file(tmp_path):
    return tmp_path / "settings.toml"


@pytest.fixture
def load(file):
    def load(text, **variables):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(file, env={f"GPUWARDEN_{k}": v for k, v in variables.items()})

    return load


@pytest.fixture
def refusal(load):
    def refusal(text, **variables):
        with pytest.raises(UserError) as caught:
            load(text, **variables)
        return str(caught.value)

    return refusal


def test_no_file_is_needed_and_the_defaults_stop_and_page_nothing():
    settings = load_settings(env={})
    assert settings == Settings()
    assert (settings.reclaim.mode, settings.alerts.receivers) == ("inform", {})


def test_a_flag_wins_over_the_environment_which_wins_over_the_file(file):
    file.write_text('[kafka]\nbootstrap = "file:1"\nprefix = "kept"')
    env = {"GPUWARDEN_CONFIG": str(file)}
    assert load_settings(env=env).kafka.bootstrap == "file:1"
    env["GPUWARDEN_KAFKA__BOOTSTRAP"] = "variable:1"
    assert load_settings(env=env).kafka.bootstrap == "variable:1"
    kafka = load_settings(kafka="flag:1", env=env).kafka
    assert (kafka.bootstrap, kafka.prefix) == ("flag:1", "kept")


def test_variables_are_toml_values_except_where_a_setting_is_text(load):
    settings = load(
        "",
        CLUSTER="2026",
        KAFKA__TLS="true",
        RECLAIM__MODE="enforce",
        SOURCES__USE='["dcgmi"]',
        RULES__HEALTH__HOT_CELSIUS="88.5",
        RULES__POLICIES='[{ name = "dev", window_seconds = 60 }]',
    )
    assert (settings.cluster, settings.kafka.tls) == ("2026", True)
    assert (settings.reclaim.mode, settings.sources.use) == ("enforce", ("dcgmi",))
    assert settings.rules.health.hot_celsius == 88.5
    assert [(p.name, p.window_seconds) for p in settings.rules.policies] == [("dev", 60)]


def test_a_variable_reaches_a_receiver_whose_name_it_cannot_spell(load):
    receivers = load(PAGER, ALERTS__PAGERDUTY__ON_CALL__MIN_SEVERITY="critical").alerts.pagerduty
    assert {name: r.min_severity for name, r in receivers.items()} == {"On-Call": "critical"}


def test_variables_that_are_not_settings_are_left_alone(load):
    others = {"PORT": "tcp://127.0.0.1:9470", "KAFKA_BOOTSTRAP_PORT": "1", "HTTP_TOKEN": SECRET}
    assert load("", **others) == Settings()


@pytest.mark.parametrize(
    ("text", "wrong", "nearest"),
    [
        ("[rules]\nwindow_second = 1", "rules.window_second", "rules.window_seconds"),
        ("[kafak]", "kafak", "kafka"),
        ("[KAFKA]", "KAFKA", "kafka"),
        ('bootstrap = "a:1"', "bootstrap", "kafka.bootstrap"),
        ('[kafka]\ncluster = "a"', "kafka.cluster", "cluster"),
        ("[[rules.policies]]\nkind = []", "rules.policies[0].kind", "rules.policies[0].kinds"),
        ("[alerts.webhook.a]\nurls = 1", "alerts.webhook.a.urls", "alerts.webhook.a.url"),
    ],
)
def test_an_unknown_key_is_named_with_the_nearest(refusal, file, text, wrong, nearest):
    assert refusal(text) == f"{file}: there is no setting {wrong}. Did you mean {nearest}?"


@pytest.mark.parametrize(
    ("text", "nearest"),
    [
        ('[reclaim]\nmode = "enforced"', "enforce"),
        ('log_level = "INFO"', "info"),
        ('[kafka]\nsasl_mechanism = "plain"', "PLAIN"),
        ('[sources]\nuse = ["nvml", "dcgm_exporter"]', "dcgm-exporter"),
        ('[rules]\nreal_util_weights = "hcp"', "hpc"),
    ],
)
def test_a_wrong_word_is_named_with_the_nearest(refusal, text, nearest):
    assert f"Did you mean {nearest!r}? It takes " in refusal(text)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ('[kafka]\npartitions = "12"', "kafka.partitions is wrong: expected a whole number, got"),
        ("[rules]\nidle_below_ratio = 5", "idle_below_ratio is wrong: expected a number <= 1"),
        ("[rules]\nheld_from_mib = inf", "rules.held_from_mib is inf. Give a finite number."),
        (PAGER + "[alerts.pagerduty.b]", "alerts.pagerduty.b is wrong: it needs routing_key."),
        (PAGER + "url = 1", "alerts.pagerduty.On-Call.url is wrong: expected text"),
        ('[[rules.policies]]\nname = "a"\nlabels = { a = "", b = 1 }', "[0].labels.b is wrong"),
        ("[rules]\nreal_util_weights = [0, 0, 0, 0]", "make at least one positive"),
    ],
)
def test_a_wrong_value_is_named_with_its_file(refusal, file, text, told):
    message = refusal(text)
    assert message.startswith(f"{file}: ")
    assert told in message


@pytest.mark.parametrize(
    ("variable", "value", "told"),
    [
        ("KAFKA__BOOTSRAP", "a:1", "Did you mean kafka.bootstrap?"),
        ("KAFKA_BOOTSTRAP", "a:1", "Did you mean GPUWARDEN_KAFKA__BOOTSTRAP?"),
        ("RECLAIM__MODE", "Enforce", "Did you mean 'enforce'?"),
        ("SOURCES__USE", "nvml,dcgmi", "expected a list in brackets, got text"),
        ("RULES__POLICIES", "[{ name = 1 }]", "rules.policies[0].name is wrong"),
        ("ALERTS__PAGERDUTY__ON_CALL__KINDS", "1", "alerts.pagerduty.On-Call.kinds is wrong"),
    ],
)
def test_a_wrong_variable_is_blamed_and_not_the_file(refusal, variable, value, told):
    message = refusal(PAGER, **{variable: value})
    assert message.startswith(f"$GPUWARDEN_{variable}")
    assert told in message


def test_a_clash_of_file_and_variable_names_both(refusal, file):
    text = '[prices]\nkarpenter_url = "http://localhost:1"'
    message = refusal(text, PRICES__PROMETHEUS_URL="http://localhost:2")
    assert message.startswith(f"{file} with $GPUWARDEN_PRICES__PROMETHEUS_URL: prices is wrong")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_files_saved_on_windows_are_read(load, encoding):
    assert load('# Ours\r\ncluster = "münchen"\r\n'.encode(encoding)).cluster == "münchen"


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        ('cluster =\N{NO-BREAK SPACE}"a"', "Type the no-break space there again"),
        ("cluster = \N{LEFT DOUBLE QUOTATION MARK}a", "Type the left double quotation mark"),
        ('```toml\ncluster = "a"\n```', "Remove the Markdown fence."),
        ('cluster = "a"\rlog_level = "info"\r', "Save it with Unix or Windows line ends."),
        ("cluster = \r\n", "Fix that line."),
        ("cluster = " + "[" * 5000, "Fix that line."),
    ],
    ids=["no-break space", "quotes", "fence", "CR", "no value", "deep"],
)
def test_a_file_that_is_not_toml_gets_a_remedy(refusal, content, remedy):
    assert remedy in refusal(content)


def test_a_secret_in_a_variable_is_kept_by_name_and_read_when_needed(load, monkeypatch):
    settings = load('[http]\ntoken = { file = "/run/token" }', HTTP__TOKEN=SECRET)
    assert SECRET not in repr(settings)
    monkeypatch.setenv("GPUWARDEN_HTTP__TOKEN", SECRET)
    assert settings.http.token.reveal() == SECRET


def test_a_variable_moves_a_secret_to_a_file(load):
    settings = load('[kafka]\npassword = { env = "OLD" }', KAFKA__PASSWORD__FILE="/run/new")
    assert settings.kafka.password == Secret(file="/run/new")


def test_a_secret_file_is_read_anew_without_its_wrapping(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    secret = Secret(file="~/key")
    for value, encoding in (("first", "utf-8-sig"), ("rotated", "utf-16")):
        (tmp_path / "key").write_text(f"{value}\r\n", encoding=encoding)
        assert secret.reveal() == value


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        (f'[kafka]\npassword = "{SECRET}"', {}),
        (f"[kafka]\npassword = {SECRET}", {}),
        (f'[kafka]\npasword = "{SECRET}"', {}),
        (f'[http]\ntoken = {{ value = "{SECRET}" }}', {}),
        (f'[alerts.webhook.a]\nurl = "http://localhost/{SECRET}"', {}),
        (f'[alerts.alertmanager.a]\nurls = ["http://me:{SECRET}@localhost"]', {}),
        ("", {"KAFKA__PASWORD": SECRET}),
        ("", {"KAFKA": f'{{ password = "{SECRET}" }}'}),
        ("", {"ALERTS__PAGERDUTY__A": SECRET}),
    ],
)
def test_a_misplaced_secret_is_refused_and_never_repeated(refusal, text, variables):
    assert SECRET not in refusal(text, **variables)


@pytest.mark.parametrize("half", ['username = "me"', 'password = { env = "A" }'])
def test_half_a_kafka_login_is_refused_rather_than_dropped(load, half):
    with pytest.raises(UserError, match="Set both"):
        load(f"[kafka]\n{half}").kafka.client_options()


def test_a_command_says_what_is_wrong_in_one_line(file):
    result = run_cli("status", "--config", file)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == (
        f"gpuwarden: Cannot read the settings file {file}: No such file or directory. "
        "Check --config.\n"
    )


def test_a_scripts_own_prometheus_variables_are_not_mistyped_settings():
    env = {"GPUWARDEN_PROMETHEUS_URL": "http://127.0.0.1:1", "GPUWARDEN_PROMETHEUS_TOKEN": "t"}
    assert load_settings(env=env) == load_settings(env={})

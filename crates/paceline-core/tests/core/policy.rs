//! Tests how a policy file is loaded, and how its errors are reported.

use paceline_core::policy::{PRESETS, Policy};

use crate::{env, load};

const SMALLEST: &str =
    "[quotas.api]\nper = [\"client_ip\"]\nlimits = [{ rate = \"100/min\" }]\n\n[routes.\"/*\"]\nenforce = [\"api\"]\n";

fn errors(text: &str) -> String {
    Policy::parse("policy.toml", text, &env).expect_err(text).to_string()
}

#[test]
fn every_preset_loads() {
    for (name, text) in PRESETS {
        assert_eq!(load(text).to_string(), load(&format!("preset = '{name}'")).to_string(), "{name}");
    }
}

#[test]
fn a_file_from_windows_means_the_same() {
    assert_eq!(load(&format!("\u{feff}{}", SMALLEST.replace('\n', "\r\n"))).to_string(), load(SMALLEST).to_string());
}

/// Loads the YCloud preset with one setting and one route overridden.
fn overridden_preset() -> Policy {
    load(
        "preset = 'ycloud'\n[responses]\nheaders = 'draft-10'\n[routes.'POST /v2/whatsapp/messages']\nenforce = ['sms']",
    )
}

#[test]
fn an_entry_replaces_the_presets_entry_entirely() {
    let policy = overridden_preset();
    let route = policy.routes.iter().find(|route| route.pattern == "POST /v2/whatsapp/messages").unwrap();
    assert!(route.pace.is_empty());
    assert!(route.queue.is_none());
    assert_eq!(policy.declared_routes().len(), 6);
}

#[test]
fn a_setting_leaves_the_presets_other_settings_in_place() {
    assert_eq!(overridden_preset().responses.request_id, "ycloud-request-id");
}

#[test]
fn all_errors_are_reported_at_once_with_their_lines() {
    let text = errors(
        r#"[quotas.api]
per = ["clientip"]
limits = [{ rate = "100" }, { rate = "0/s" }, { rate = "5/s", brust = 2 }]
[routes."/a/{x}"]
enforce = ["apis"]
[routes."/A/{y}/"]
enforce = ["api"]
cost = 6
"#,
    );
    for expected in [
        "policy.toml:2:8",
        "unknown key `clientip`; did you mean `client_ip`?",
        "no period; write \"100/s\"",
        "a limit of zero",
        "unknown field `brust`; did you mean `burst`?",
        "policy.toml:5:12",
        "did you mean `api`?",
        "same requests as `/a/{x}`",
        "can never fit `api`",
    ] {
        assert!(text.contains(expected), "{expected} is not in:\n{text}");
    }
    assert_eq!(text.matches("error: ").count(), 7, "{text}");
}

#[test]
fn a_mistake_is_reported_and_never_silently_drops_a_limit() {
    for (addition, expected) in [
        ("[quota.x]", "did you mean `quotas`?"),
        ("[quotas.x]\nper = []\nlimits = [{ rate = '5/s' }]\ncost = { json = '/n', default = 9 }", "can never fit"),
        ("[quotas.x]\nper = []\nlimits = []\nsettle.json = ['/a', '/a']", "listed twice"),
        ("[quotas.x]\nper = []\nlimits = []\nsettle = '/a'", "a table such as"),
        ("[quotas.x]\nper = []\nlimits = []\ncount = [401]", "status = [401, 403]"),
        ("[quotas.x]\nper = []\nlimits = []\nthrottled_by.status = 200", "every answer with status 200"),
        ("[routes.'/x']\ncost.json = '/n'", "belongs on the quota"),
        ("[quotas.x]\nlimits = []", "needs `per"),
        ("[quotas.x]\nper = []", "needs `limits"),
        ("[quotas.x]\nper = []\nlimits = ['5/s']", "must be a table"),
        ("[quotas.x]\nper = []\nlimits = [{ rate = 5 }]", "no period"),
        ("[quotas.x]\nper = []\nlimits = [{ rate = '5/s' }, { rate = '6/s' }]", "count the same thing"),
        ("[quotas.x]\nper = []\nlimits = [{ rate = '5/s', algorithm = 'fixed_window', burst = 9 }]", "only a token"),
        ("[quotas.x]\nper = []\nlimits = [{ rate = '5/100ms' }]", "whole number of seconds"),
        ("[quotas.x]\nper = []\nlimits = [{ rate = '4000000000/week' }]", "too large"),
        ("[quotas.x]\nper = []\nlimits = [{ in_flight = 0 }]", "from 1 to"),
        ("[quotas.x]\nper = ['account']\nlimits = []", "[auth] header"),
        ("[quotas.'a b']\nper = []\nlimits = []", "a name is a letter"),
        ("[keys.k]\nheader = 'a'\nquery = 'b'", "exactly one of"),
        ("[keys.k]\njson = 'from'", "JSON pointer"),
        ("[keys.k]\npath = 'id'\n[quotas.x]\nper = ['k']\nlimits = []\n[routes.'/a']\npace = ['x']", "needs `{id}`"),
        ("[routes.'PSOT /a']", "unknown method"),
        ("[routes.'/a/*/b']", "cannot match"),
        ("[routes.'/a/:id']", "`{id}`"),
        ("[routes.'/a']\nqueue = { status_at = '/a' }", "{id}"),
        ("[plans.pro]\napl = []", "did you mean `api`?"),
        ("[assign]\nclient_ip.'10.0.0.1' = 'pro'", "unknown plan `pro`"),
        ("[keys.k]\nquery = 'k'\n[plans.pro]\napi = []\n[assign]\nk.a = 'pro'", "no quota of `pro` has `k`"),
        ("[auth]\nheader = 'k'\n[accounts.a]\nkeys = [{ env = 'NONE' }]", "NONE is not set"),
        ("[auth]\nheader = 'k'\n[accounts.a]\nkeys = []", "no usable key"),
        ("[upstream]\nurl = 'localhost:3000'", "http://"),
        ("[upstream]\ntimeout = 60", "a duration"),
        ("[server\n", "policy.toml:7"),
    ] {
        let text = errors(&format!("{SMALLEST}{addition}"));
        assert!(text.contains(expected), "{expected} is not in:\n{text}");
    }
}

#[test]
fn a_misspelt_preset_gets_a_suggestion() {
    assert!(errors("preset = 'yclod'").contains("did you mean `ycloud`?"));
}

#[test]
fn a_key_typed_into_the_policy_is_not_repeated() {
    let text = errors("[auth]\nheader = 'k'\n[accounts.a]\nkeys = ['sk-live-1']");
    assert!(text.contains("policy.toml:4"), "{text}");
    assert!(!text.contains("sk-live-1"), "{text}");
}

#[test]
fn a_syntax_error_in_the_accounts_does_not_repeat_a_key() {
    for text in [
        "[accounts.acme]\nkeys = [sk-live-1]",
        "[accounts.acme]\nkeys = ['sk-live-1]",
        "[accounts]\nacme.keys = [\n  'sk-live-1' 'sk-live-2',\n]",
        "accounts.acme.keys = [\n  sk-live-1,\n]",
        "accounts = { acme = { keys = [sk-live-1] } }",
    ] {
        let shown = errors(text);
        assert!(!shown.contains("sk-live"), "{shown}");
    }
}

#[test]
fn a_syntax_error_after_the_accounts_shows_its_line() {
    let shown = errors("[accounts.acme]\n[quotas.api]\nper = [account]");
    assert!(shown.contains("per = [account]"), "{shown}");
}

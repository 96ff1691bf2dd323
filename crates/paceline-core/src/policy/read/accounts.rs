//! Reads `[auth]` and `[accounts]`. Only the digest of each account key is kept.

use sha2::{Digest, Sha256};

use super::settings::header_name;
use super::{Field, entries, section};
use crate::policy::{ANONYMOUS, Auth, Upstream};
use crate::request::MAX_VALUE;

pub(super) fn auth(root: Field, env: &dyn Fn(&str) -> Option<String>) -> Auth {
    let get = section(root, "auth", &["header", "verify", "lookup"]);
    let verify = get("verify").and_then(|field| {
        field.parsed("a harmless call, such as \"GET /v2/balance\"", |text| {
            let (method, path) = text.trim().split_once(' ').filter(|(_, path)| path.trim().starts_with('/'))?;
            Some((method.to_ascii_uppercase().parse().ok()?, path.trim().parse().ok()?))
        })
    });
    let lookup = get("lookup").and_then(|field| field.parsed(Upstream::URL_SYNTAX, Upstream::parse_url));
    if let Some(accounts) = root.get("accounts")
        && lookup.is_some()
    {
        accounts.fail_name::<()>("accounts come from `[accounts]` or from `auth.lookup`; keep one");
    }
    let mut auth = Auth { lookup, header: get("header").and_then(header_name), verify, ..Auth::default() };
    if let Some(needs_header) = root.get("accounts").or(get("verify")).or(get("lookup"))
        && get("header").is_none()
    {
        needs_header.fail_name::<()>("this needs a credential to read; add `[auth] header = \"X-API-Key\"`");
    }

    for account in entries(root, "accounts") {
        let name = account.name();
        if !Auth::is_account_name(name) {
            account
                .fail_name::<()>(format!("an account's name is 1 to {MAX_VALUE} bytes of text, and not `{ANONYMOUS}`"));
        }
        let keys = account.deny_unknown_fields(&["keys"]).require("keys", "[{ env = \"ACME_KEY\" }]");
        for key in keys.into_iter().flat_map(Field::items) {
            let Some(digest) = digest(key, env) else { continue };
            if let Some(other) = auth.accounts.insert(digest, name.into())
                && other != name
            {
                key.fail::<()>(format!("`{other}` and `{name}` have the same key; give each account its own"));
            }
        }
    }
    // With no listed keys every key is accepted, so removing the last key must be an error.
    if let Some(accounts) = root.get("accounts")
        && auth.accounts.is_empty()
    {
        accounts.fail_name::<()>("`[accounts]` has no usable key; add one, or remove the table");
    }
    auth
}

/// Reads an account key, given as an environment variable or as a SHA-256, and returns its digest.
fn digest(key: Field, env: &dyn Fn(&str) -> Option<String>) -> Option<[u8; 32]> {
    match (key.get("env"), key.get("sha256")) {
        (Some(variable), None) => {
            key.deny_unknown_fields(&["env"]);
            let name = variable.text()?;
            let value = env(name).filter(|value| !value.trim().is_empty());
            let value = value.or_else(|| variable.fail(format!("the variable {name} is not set, or is empty")))?;
            Some(Sha256::digest(value.trim()).into())
        }
        (None, Some(digest)) => {
            key.deny_unknown_fields(&["sha256"]);
            digest.parsed("64 hex digits: `printf %s KEY | sha256sum`", |text| hex::FromHex::from_hex(text.trim()).ok())
        }
        _ => {
            key.fail("a key is `{ env = \"VARIABLE\" }` or `{ sha256 = \"HEX\" }`, so that the policy holds no secret")
        }
    }
}

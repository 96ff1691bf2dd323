//! The policy's JSON Schema says what the reader does.

use serde_json::Value;

use crate::harness::*;

async fn printed(args: &[&str]) -> String {
    run(command(&std::env::temp_dir()).args(args)).await.1
}

/// Each table in the schema, as a policy that has nothing but an unknown field there, and the fields that it lists.
fn tables(schema: &Value, root: &Value, wrap: &dyn Fn(&str) -> String, found: &mut Vec<(String, Vec<String>)>) {
    if let Some(reference) = schema["$ref"].as_str() {
        return tables(root.pointer(&reference[1..]).unwrap(), root, wrap, found);
    }
    schema["anyOf"].get(0).into_iter().for_each(|one| tables(one, root, wrap, found));
    let fields = schema["properties"].as_object().into_iter().flatten().map(|(name, field)| (name.as_str(), field));
    if fields.clone().count() > 0 {
        found.push((wrap("{ zzzz = 1 }"), fields.clone().map(|(name, _)| name.into()).collect()));
    }
    for (name, field) in fields.chain(Some(("x", &schema["additionalProperties"])).filter(|(_, any)| any.is_object())) {
        tables(field, root, &|inner| wrap(&format!("{{ {name} = {inner} }}")), found);
    }
}

#[tokio::test]
async fn it_has_the_same_fields_as_the_reader() {
    let (schema, mut found) = (serde_json::from_str(&printed(&["schema"]).await).unwrap(), Vec::new());
    tables(&schema, &schema, &|table| table.into(), &mut found);
    // A plan's limits are a quota's, and are read only if it exists.
    found.retain(|(policy, _)| !policy.starts_with("{ plans"));
    assert!(found.len() >= 15);
    for (policy, fields) in found {
        let error = paceline::parse_policy(policy[1..policy.len() - 1].trim()).unwrap_err().to_string();
        assert!(error.contains(&format!("the choices are `{}`\n", fields.join("`, `"))), "{policy}: {error}");
    }
}

#[tokio::test]
async fn it_accepts_the_presets_and_the_manuals_policies_and_refuses_a_misspelt_field() {
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.add_resource("urn:policy", serde_json::from_str(&printed(&["schema"]).await).unwrap()).unwrap();
    let schema = compiler.compile("urn:policy", &mut schemas).unwrap();
    let check =
        |policy: &str| schemas.validate(&toml::from_str(policy).unwrap(), schema).map_err(|error| error.to_string());
    let presets = [printed(&["init", "--preset=ycloud"]).await, printed(&["init", "--preset=whatsapp-cloud"]).await];
    for policy in presets.into_iter().chain(crate::docs::blocks("toml").into_iter().flat_map(|(_, blocks)| blocks)) {
        assert_eq!(check(&policy), Ok(()), "{policy}");
    }
    assert!(check("quotas.api = { per = [], limits = [{ rte = '1/s' }] }").is_err());
}

#[tokio::test]
async fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = printed(&["completions", shell]).await;
        assert!(script.contains("resolve") && script.contains("drain-delay"), "{shell}");
    }
}

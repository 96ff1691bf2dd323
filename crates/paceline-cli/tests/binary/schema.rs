//! The policy's JSON Schema agrees with the policy parser, and the shell completions with the command line.

use serde_json::Value;

use crate::harness::*;

/// What a successful run of the binary prints.
async fn printed(args: &[&str]) -> String {
    let (code, output) = run(command(&std::env::temp_dir()).args(args)).await;
    assert_eq!(code, 0, "{args:?}: {output}");
    output
}

/// A table of the schema.
struct Table {
    /// A policy, as an inline table, that has nothing but an unknown field in this table.
    policy: String,
    fields: Vec<String>,
}

/// Collects the tables at and under `schema`. `wrap` nests a value at the place in a policy that `schema` describes.
fn tables(schema: &Value, root: &Value, wrap: &dyn Fn(&str) -> String, found: &mut Vec<Table>) {
    if let Some(reference) = schema["$ref"].as_str() {
        return tables(root.pointer(&reference[1..]).unwrap(), root, wrap, found);
    }
    for choice in schema["anyOf"].as_array().into_iter().flatten() {
        tables(choice, root, wrap, found);
    }
    if let Some(fields) = schema["properties"].as_object().filter(|fields| !fields.is_empty()) {
        found.push(Table { policy: wrap("{ zzzz = 1 }"), fields: fields.keys().cloned().collect() });
        for (name, field) in fields {
            tables(field, root, &|inner| wrap(&format!("{{ {name} = {inner} }}")), found);
        }
    }
    if schema["additionalProperties"].is_object() {
        tables(&schema["additionalProperties"], root, &|inner| wrap(&format!("{{ x = {inner} }}")), found);
    }
}

#[tokio::test]
async fn the_schema_has_the_same_fields_as_the_parser() {
    let schema = serde_json::from_str(&printed(&["schema"]).await).unwrap();
    let mut found = Vec::new();
    tables(&schema, &schema, &|table| table.into(), &mut found);
    // A plan has the same limits as a quota, and the parser reads them only if that quota exists.
    found.retain(|table| !table.policy.starts_with("{ plans"));
    assert!(found.len() >= 15, "the schema has only {} tables", found.len());
    for Table { policy, fields } in found {
        let error = paceline_engine::parse_policy(policy[1..policy.len() - 1].trim()).unwrap_err().to_string();
        assert_contains!(error, format!("the choices are `{}`\n", fields.join("`, `")), "{policy}");
    }
}

/// Compiles the printed schema into a function that validates a policy.
async fn validator() -> impl Fn(&str) -> Result<(), String> {
    let mut schemas = boon::Schemas::new();
    let mut compiler = boon::Compiler::new();
    compiler.add_resource("urn:policy", serde_json::from_str(&printed(&["schema"]).await).unwrap()).unwrap();
    let schema = compiler.compile("urn:policy", &mut schemas).unwrap();
    move |policy| schemas.validate(&toml::from_str(policy).unwrap(), schema).map_err(|error| error.to_string())
}

#[tokio::test]
async fn the_schema_accepts_the_presets_and_the_manuals_policies() {
    let check = validator().await;
    let presets = [printed(&["init", "--preset=ycloud"]).await, printed(&["init", "--preset=whatsapp-cloud"]).await];
    for policy in presets.into_iter().chain(crate::docs::blocks("toml").into_iter().flat_map(|(_, blocks)| blocks)) {
        assert_eq!(check(&policy), Ok(()), "{policy}");
    }
}

#[tokio::test]
async fn the_schema_refuses_a_misspelt_field() {
    let check = validator().await;
    assert_ne!(check("quotas.api = { per = [], limits = [{ rte = '1/s' }] }"), Ok(()));
}

#[tokio::test]
async fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = printed(&["completions", shell]).await;
        assert_contains!(script, "resolve", "{shell}");
        assert_contains!(script, "drain-delay", "{shell}");
    }
}

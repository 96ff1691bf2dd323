//! A cell stays text: whatever it holds, the body has the template's shape. The first line is the cell.
#![no_main]

#[allow(dead_code, reason = "the binary uses the rest")]
#[path = "../../crates/paceline-cli/src"]
mod cli {
    pub mod table;
    pub mod send {
        pub mod address;
        pub mod sheet;
        pub mod template;
    }
}

use cli::send::sheet::Cell;
use cli::send::template::Template;
use cli::table;
use serde_json::Value;

fn shape(value: &Value) -> Value {
    match value {
        Value::String(_) => "".into(),
        Value::Number(_) => 0.into(),
        Value::Array(items) => items.iter().map(shape).collect(),
        Value::Object(fields) => fields.iter().map(|(name, value)| (name.clone(), shape(value))).collect(),
        other => other.clone(),
    }
}

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (cell, text) = input.split_once('\n').unwrap_or(("", input));
    let (cell, mut body) = (Cell::of_text(cell), Vec::new());
    let (phones, country) = (["/to".into()], "BR".parse().ok());
    if Template::parse(text, &phones).is_ok_and(|template| template.render(|_| Some(&cell), country, &mut body).is_ok())
    {
        let [given, filled] = [text.trim_start_matches('\u{feff}').as_bytes(), &body].map(serde_json::from_slice);
        assert_eq!(shape(&filled.unwrap()), shape(&given.unwrap()));
    }
});

//! The top-level fields of a JSON object, for reading a few and passing the rest on byte for byte.

use std::collections::BTreeMap;

use compact_str::CompactString;
use serde_json::value::RawValue;

/// The top-level fields of a JSON object, unparsed.
pub struct Fields<'b>(BTreeMap<CompactString, &'b RawValue>);

impl<'b> Fields<'b> {
    /// `None` if the body is no JSON object.
    pub fn of(body: &'b [u8]) -> Option<Self> {
        serde_json::from_slice(body).ok().map(Self)
    }

    /// A field that is a string or a whole number.
    pub fn text(&self, name: &str) -> Option<String> {
        let raw = self.0.get(name)?.get();
        serde_json::from_str(raw).ok().or_else(|| raw.parse::<u64>().ok().map(|number| number.to_string()))
    }

    /// A field's JSON.
    pub fn raw(&self, name: &str) -> Option<&'b str> {
        self.0.get(name).map(|raw| raw.get())
    }

    /// Each field's name and its JSON, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, raw)| (name.as_str(), raw.get()))
    }

    /// The object with `added` in place of any fields of the same names.
    pub fn with(&self, added: &[(&str, &str)]) -> Vec<u8> {
        #[derive(serde::Serialize)]
        #[serde(untagged)]
        enum Field<'a> {
            Own(&'a RawValue),
            Added(&'a str),
        }
        let own = self.0.iter().filter(|(name, _)| added.iter().all(|(added, _)| name != added));
        let all = added
            .iter()
            .map(|&(name, text)| (name, Field::Added(text)))
            .chain(own.map(|(name, raw)| (name.as_str(), Field::Own(raw))));
        let mut out = Vec::with_capacity(1_024);
        serde::Serializer::collect_map(&mut serde_json::Serializer::new(&mut out), all).expect("it was JSON before");
        out
    }
}

//! Reads the input file, a table or JSON Lines, and turns each row into a request body.
//!
//! Each body is classified against the policy exactly as the gateway will classify it, so that an invalid row is found
//! before anything is sent.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Read};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use http::request::Parts;
use icu_normalizer::ComposingNormalizerBorrowed;
use paceline_core::classify::{Account, Classified, RequestParts};
use paceline_core::policy::Policy;
use paceline_core::request::Fields;
use serde_json::{Map, Value};

use super::address::{self, Country};
use super::keys::{Key, RowKeys, Version1Keys, cell_key, key_of, version_1_keys};
use super::sheet::{self, Header, Record, column_name};
use super::template::{Template, quote_with_error};

const MAX_FILE: u64 = 4 << 30;
/// The bytes reserved for the `externalId` that may be added to a body.
const EXTERNAL_ID_ROOM: usize = 64;

/// The input file, with the settings that turn its rows into requests.
pub struct Source<'p> {
    pub path: PathBuf,
    pub sheet: Option<String>,
    /// The template for a table's rows, or `None` for JSON Lines.
    pub template: Option<Template>,
    /// The name of `--id-column`.
    pub id_column: Option<String>,
    pub country: Option<Country>,
    /// The JSON pointers at which a body may have a phone number.
    pub phones: Vec<String>,
    pub policy: &'p Policy,
    /// The request head that every body is sent with.
    pub head: Parts,
}

/// One row of the file, which may be invalid.
pub struct SourceRow<'r> {
    pub number: u32,
    /// The validated row, or the reason that it is invalid.
    pub row: Result<ValidRow<'r>, String>,
    /// Computes the row's keys under ledger format version 1, or `None` if that version could not have sent the row.
    pub version_1_keys: &'r dyn Fn() -> Option<Version1Keys>,
}

/// A row that has passed validation.
pub struct ValidRow<'r> {
    pub keys: RowKeys,
    /// A hash that is equal for rows that would give one person the same message.
    pub message: u64,
    pub body: &'r [u8],
    pub classified: Classified<'r>,
    /// Computes the [`cell_key`] of each of the row's cells.
    pub cells: &'r dyn Fn() -> Vec<Key>,
}

type RowVisitor<'e> = &'e mut dyn FnMut(SourceRow) -> Result<()>;

/// A line of JSON whose recipient has been rewritten in E.164.
struct NormalizedLine {
    /// The body to send. All other fields keep their original bytes.
    body: Vec<u8>,
    /// The canonical form of the body, from which the ledger's key is computed.
    canonical: Vec<u8>,
}

impl Source<'_> {
    /// Calls `each` for every row.
    pub fn read(&self, each: RowVisitor) -> Result<()> {
        self.read_file(each).with_context(|| format!("cannot use {}", self.path.display()))
    }

    fn read_file(&self, each: RowVisitor) -> Result<()> {
        let metadata = self.path.metadata()?;
        ensure!(metadata.is_file(), "it must be a plain file, because it is read twice");
        ensure!(metadata.len() <= MAX_FILE, "it is over 4 GiB");
        match &self.template {
            Some(template) => self.read_table(template, each),
            None => self.read_lines(each),
        }
    }

    fn read_table(&self, template: &Template, each: RowVisitor) -> Result<()> {
        let id_column = self.id_column.as_ref().and_then(|name| template.columns.iter().position(|own| own == name));
        let mut body = Vec::new();
        sheet::read(&self.path, self.sheet.as_deref(), &template.columns, |header: &Header, record: &Record| {
            let cell = |column: usize| record.cells.get(header.column_indexes[column]);
            let cells = || {
                let named = header.names.iter().zip(&record.cells).filter(|(name, _)| !name.is_empty());
                named
                    .filter_map(|(name, cell)| {
                        let text = cell.shown.as_ref().ok().filter(|text| !text.is_empty())?;
                        Some(cell_key(name, text))
                    })
                    .collect()
            };
            body.clear();
            let rendered = match &record.error {
                Some(error) => Err(error.clone()),
                None => template.render(cell, self.country, &mut body),
            };
            let id_key = |column: usize| Ok(cell_key(&template.columns[column], template.text(column, cell(column))?));
            let id = rendered.and_then(|()| id_column.map(id_key).transpose());
            each(SourceRow {
                number: record.number,
                row: id.and_then(|id| self.row(&body, &body, id, &cells)),
                version_1_keys: &|| version_1_keys(template, cell, id_column).filter(|_| record.error.is_none()),
            })
        })
    }

    fn read_lines(&self, each: RowVisitor) -> Result<()> {
        let mut file = BufReader::new(File::open(&self.path)?);
        let mut line = Vec::new();
        let limit = self.policy.server.max_body;
        for number in 1.. {
            line.clear();
            if (&mut file).take(limit as u64 + 1).read_until(b'\n', &mut line)? == 0 {
                break;
            }
            ensure!(line.len() <= limit, "line {number} is over {limit} bytes long");
            let body = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            if !body.is_empty() {
                self.read_line(number, body, each)?;
            }
        }
        Ok(())
    }

    fn read_line(&self, number: u32, line: &[u8], each: RowVisitor) -> Result<()> {
        let object = match serde_json::from_slice::<Map<String, Value>>(line) {
            Ok(fields) => Value::Object(fields),
            Err(error) => {
                let row = Err(format!("it is not a JSON object ({error}); a table needs --template"));
                return each(SourceRow { number, row, version_1_keys: &|| None });
            }
        };
        let fields = || object.as_object().into_iter().flatten();
        let keyed = |(name, value): (&String, &Value)| Some(cell_key(&column_name(name), &scalar(value)?));
        let cells = || fields().filter_map(keyed).collect();
        let id = self.id_column.as_ref().map(|wanted| {
            let field = fields().find(|(name, _)| column_name(name) == *wanted);
            field.and_then(keyed).ok_or_else(|| format!("it has no `{wanted}` that is a string or a number"))
        });
        let id = id.transpose();
        // The key is computed from a canonical form, so that spacing and field order do not change a row's identity.
        let canonical = serde_json::to_vec(&object)?;
        let version_1_keys = || Some(Version1Keys::new(id.clone().ok()?, key_of(&[&canonical]), &Fields::of(line)?));

        let normalized = self.classify(line).and_then(|_| self.normalize_recipients(line, &object));
        let row = match &normalized {
            Ok(Some(NormalizedLine { body, canonical })) => {
                id.clone().and_then(|id| self.row(body, canonical, id, &cells))
            }
            Ok(None) => id.clone().and_then(|id| self.row(line, &canonical, id, &cells)),
            Err(error) => Err(error.clone()),
        };
        each(SourceRow { number, row, version_1_keys: &version_1_keys })
    }

    /// Rewrites a line's phone numbers in E.164, or returns `None` if they already have that form. Only top-level
    /// fields are rewritten, so a nested number in another form is an error.
    fn normalize_recipients(&self, line: &[u8], object: &Value) -> Result<Option<NormalizedLine>, String> {
        let mut normalized = Vec::new();
        for pointer in self.phones.iter().filter(|pointer| *pointer != "/from") {
            let Some(text) =
                object.pointer(pointer).and_then(scalar).filter(|text| !address::is_not_a_phone_number(text))
            else {
                continue;
            };
            let number = address::phone_number(&text, self.country).map_err(|error| quote_with_error(&text, error))?;
            let name = &pointer[1..];
            if number != text && object.get(name).is_none() {
                return Err(quote_with_error(&text, &format!("must be written {number}")));
            }
            if number != text {
                normalized.push((name, number));
            }
        }
        let normalized: Vec<(&str, &str)> = normalized.iter().map(|(name, number)| (*name, number.as_str())).collect();
        let Some(fields) = Fields::of(line).filter(|_| !normalized.is_empty()) else { return Ok(None) };
        let mut object = object.clone();
        for &(name, number) in &normalized {
            object[name] = number.into();
        }
        Ok(Some(NormalizedLine { body: fields.with(&normalized), canonical: object.to_string().into_bytes() }))
    }

    fn classify(&self, body: &[u8]) -> Result<Classified<'_>, String> {
        let policy = self.policy;
        let head = &self.head;
        let request_parts = RequestParts {
            head,
            body: Some(body),
            account: &Account::anonymous(),
            peer: Some(Ipv4Addr::LOCALHOST.into()),
        };
        let route = policy.route(&head.method, head.uri.path(), &head.headers);
        route.and_then(|route| policy.classify(route, request_parts)).map_err(|problem| problem.to_string())
    }

    /// Validates a body and computes its keys. `canonical` is the form of the body by which the ledger identifies it.
    fn row<'r>(
        &'r self,
        body: &'r [u8],
        canonical: &[u8],
        id: Option<Key>,
        cells: &'r dyn Fn() -> Vec<Key>,
    ) -> Result<ValidRow<'r>, String> {
        if body.len() + EXTERNAL_ID_ROOM > self.policy.server.max_body {
            return Err(format!("its message is over {} bytes long", self.policy.server.max_body));
        }
        let classified = self.classify(body)?;
        let fields = Fields::of(canonical).ok_or("it is not a JSON object")?;
        Ok(ValidRow {
            keys: RowKeys::new(id, key_of(&[canonical]), &fields),
            message: message_hash(&fields),
            body,
            classified,
            cells,
        })
    }
}

/// Returns a JSON string or number as text.
fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// Hashes the message as its recipient sees it, to detect repeats. The hash ignores the `externalId`, the Unicode
/// normalization form, and the display name and letter case of an email address.
fn message_hash(fields: &Fields) -> u64 {
    let mut hasher = DefaultHasher::new();
    for (name, json) in fields.iter().filter(|(name, _)| *name != "externalId") {
        name.hash(&mut hasher);
        if name == "to" && json.matches('@').count() == 1 {
            let address = json.rsplit('<').next().unwrap_or(json).trim_matches(['"', '>', ' ']);
            address.to_lowercase().hash(&mut hasher);
        } else {
            ComposingNormalizerBorrowed::new_nfc().normalize(json).hash(&mut hasher);
        }
    }
    hasher.finish()
}

//! The file's rows as request bodies, each checked as the gateway will check it.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use http::request::Parts;
use paceline::Policy;
use paceline_core::classify::{Account, Classified, Facts};
use paceline_queue::message::digest;
use serde_json::{Map, Value};

use super::sheet::{self, Header, Record, column_name};
use super::template::{Template, international};

const MAX_FILE: u64 = 4 << 30;
/// Room for the `externalId` that a body may be given.
const EXTERNAL_ID_ROOM: usize = 64;

/// What a row is known by.
pub type Key = [u8; 16];

pub fn key_of(fields: &[&[u8]]) -> Key {
    *digest(fields).first_chunk().expect("it has 32 bytes")
}

/// Stands for one cell, so that a later run can know a row by any column that it had. A phone number is the same
/// however the sheet has been saved since.
pub fn cell_key(column: &str, text: &str) -> Key {
    let text = international(text).unwrap_or_else(|_| text.into());
    let mut key = key_of(&[column.as_bytes(), text.as_bytes()]);
    key[..4].copy_from_slice(&column_tag(column));
    key
}

/// The first bytes of the key of each of a column's cells.
pub fn column_tag(column: &str) -> [u8; 4] {
    *key_of(&[column.as_bytes()]).first_chunk().expect("it has 16 bytes")
}

pub struct Source<'p> {
    pub path: PathBuf,
    pub sheet: Option<String>,
    /// `None` for JSON Lines.
    pub template: Option<Template>,
    /// The name of `--id-column`.
    pub id_column: Option<String>,
    pub policy: &'p Policy,
    /// The request that each body goes with.
    pub head: Parts,
}

/// A row that is fit to send.
pub struct Row<'r> {
    pub key: Key,
    pub body_key: Key,
    pub body: &'r [u8],
    pub classified: Classified<'r>,
    /// Works out the [`cell_key`] of each of its cells.
    pub cells: &'r dyn Fn() -> Vec<Key>,
}

type Each<'e> = &'e mut dyn FnMut(u32, Result<Row, String>) -> Result<()>;

impl Source<'_> {
    /// Calls `each` with every row's number, and the row or what is wrong with it.
    pub fn read(&self, each: Each) -> Result<()> {
        let read = |each| {
            let metadata = self.path.metadata()?;
            ensure!(metadata.is_file(), "it must be a plain file, because it is read twice");
            ensure!(metadata.len() <= MAX_FILE, "it is over 4 GiB");
            match &self.template {
                Some(template) => self.read_table(template, each),
                None => self.read_lines(each),
            }
        };
        read(each).with_context(|| format!("cannot use {}", self.path.display()))
    }

    fn read_table(&self, template: &Template, each: Each) -> Result<()> {
        let id_column =
            self.id_column.as_ref().and_then(|name| Some((name, template.columns.iter().position(|own| own == name)?)));
        let mut body = Vec::new();
        sheet::read(&self.path, self.sheet.as_deref(), &template.columns, |header: &Header, record: &Record| {
            let cell = |column: usize| record.cells.get(header.places[column]);
            let cells = || {
                let named = header.names.iter().zip(&record.cells).filter(|(name, _)| !name.is_empty());
                named
                    .filter_map(|(name, cell)| {
                        Some(cell_key(name, cell.as_ref().ok().filter(|text| !text.is_empty())?))
                    })
                    .collect()
            };
            body.clear();
            let rendered = record.fault.clone().map_or_else(|| template.render(cell, &mut body), Err);
            let id = rendered.and_then(|()| {
                id_column.map(|(name, column)| Ok(cell_key(name, template.text(column, cell(column))?))).transpose()
            });
            each(record.number, id.and_then(|id| self.row(&body, key_of(&[&body]), id, &cells)))
        })
    }

    fn read_lines(&self, each: Each) -> Result<()> {
        let (mut file, mut line, limit) =
            (BufReader::new(File::open(&self.path)?), Vec::new(), self.policy.server.max_body);
        for number in 1.. {
            line.clear();
            if (&mut file).take(limit as u64 + 1).read_until(b'\n', &mut line)? == 0 {
                break;
            }
            ensure!(line.len() <= limit, "line {number} is over {limit} bytes long");
            let body = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            if body.is_empty() {
                continue;
            }
            let fields = match serde_json::from_slice::<Map<String, Value>>(body) {
                Ok(fields) => fields,
                Err(error) => {
                    each(number, Err(format!("it is not a JSON object ({error}); a table needs --template")))?;
                    continue;
                }
            };
            let keyed = |(name, value): (&String, &Value)| match value {
                Value::String(text) => Some(cell_key(&column_name(name), text)),
                Value::Number(number) => Some(cell_key(&column_name(name), &number.to_string())),
                _ => None,
            };
            let id = self.id_column.as_ref().map(|wanted| {
                let field = fields.iter().find(|(name, _)| column_name(name) == *wanted);
                field.and_then(keyed).ok_or_else(|| format!("it has no `{wanted}` that is a string or a number"))
            });
            // Spacing and the order of fields do not make another message.
            let (body_key, cells) =
                (key_of(&[&serde_json::to_vec(&fields)?]), || fields.iter().filter_map(keyed).collect());
            each(number, id.transpose().and_then(|id| self.row(body, body_key, id, &cells)))?;
        }
        Ok(())
    }

    fn row<'r>(
        &'r self,
        body: &'r [u8],
        body_key: Key,
        id: Option<Key>,
        cells: &'r dyn Fn() -> Vec<Key>,
    ) -> Result<Row<'r>, String> {
        let (policy, head) = (self.policy, &self.head);
        if body.len() + EXTERNAL_ID_ROOM > policy.server.max_body {
            return Err(format!("its message is over {} bytes long", policy.server.max_body));
        }
        let facts = Facts { head, body, account: &Account::anonymous(), peer: Some(Ipv4Addr::LOCALHOST.into()) };
        let classified =
            policy.route(&head.method, head.uri.path(), &head.headers).and_then(|route| policy.classify(route, facts));
        Ok(Row {
            key: id.unwrap_or(body_key),
            body_key,
            body,
            classified: classified.map_err(|problem| problem.to_string())?,
            cells,
        })
    }
}

//! The flags of `paceline send`, and their conversion into a policy, a row source and a credential.

use std::path::{Path, PathBuf};

use anyhow::Context;
use http::request::Parts;
use http::{HeaderMap, Request, Uri};
use paceline_core::policy::Policy;
use paceline_core::policy::{Auth, KeyFormat};
use paceline_server::{Destination, PolicySource};

use super::address::Country;
use super::sheet::column_name;
use super::source::Source;
use super::template::Template;
use crate::args::{UpstreamArgs, UrlParser, presets};
use crate::exit::{Failure, Outcome};
use crate::secrets;

#[derive(clap::Args)]
#[command(after_help = "The credential is read from PACELINE_API_KEY.")]
pub struct Args {
    /// A CSV or xlsx table, or JSON Lines with a request body on each line
    pub file: PathBuf,
    /// The provider's built-in policy
    #[arg(long, env = "PACELINE_PRESET", value_name = "NAME", value_parser = presets(), required_unless_present = "policy")]
    preset: Option<String>,
    /// A policy file, in place of a preset
    #[arg(long, env = "PACELINE_POLICY", value_name = "FILE", conflicts_with = "preset")]
    policy: Option<PathBuf>,
    /// Where each row goes, such as "POST /v2/whatsapp/messages"
    #[arg(long, value_name = "METHOD PATH")]
    route: String,
    /// For a table: a JSON body with {{column}} marks in its strings
    #[arg(long, value_name = "FILE.json")]
    pub template: Option<PathBuf>,
    /// How to read a phone number without + or 00: as in this country, such as BR, or `any` if all begin with a calling code
    #[arg(long, value_name = "XX")]
    country: Option<Country>,
    /// The sheet of a workbook, if several would do
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
    /// Know a row by this column, so that it or the template can be mended later
    #[arg(long, value_name = "NAME")]
    id_column: Option<String>,
    /// The mailing that the rows belong to. A new name sends every row again
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub campaign: String,
    #[command(flatten)]
    pub upstream: UpstreamArgs,
    /// Use the queue of a running `paceline pace`, and yield to its live traffic
    #[arg(long, value_name = "URL", value_parser = UrlParser, conflicts_with_all = ["upstream", "sandbox"])]
    pub via: Option<Uri>,
    /// Go on with a campaign although the provider's host has changed
    #[arg(long)]
    pub upstream_moved: bool,
    /// The folder that remembers what has been sent
    #[arg(long, env = "PACELINE_STATE", value_name = "DIR", default_value = "paceline-data/send")]
    state: PathBuf,
    /// Write each row's state to this file
    #[arg(long, value_name = "FILE.csv")]
    pub report: Option<PathBuf>,
    /// Check the file and show what would be sent, but send nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Send at most this many rows in this run
    #[arg(long, value_name = "N")]
    pub limit: Option<u64>,
    /// Send the good rows even if some are bad
    #[arg(long)]
    pub skip_invalid: bool,
    /// Send rows that give one person the same message more than once
    #[arg(long)]
    pub allow_repeats: bool,
    /// Try the rows that failed again
    #[arg(long)]
    pub retry_failed: bool,
}

impl Args {
    pub fn policy_source(&self) -> PolicySource {
        match &self.policy {
            Some(path) => PolicySource::File(path.clone()),
            None => PolicySource::Preset(self.preset.clone().expect("clap requires one")),
        }
    }

    pub fn policy(&self) -> Outcome<Policy> {
        Ok(self.policy_source().load()?.for_caller())
    }

    /// The state folder for a destination. The sandbox has a separate folder, so that a trial run marks no row as sent.
    pub fn state(&self, destination: &str) -> PathBuf {
        if destination == Destination::SANDBOX { self.state.join("sandbox") } else { self.state.clone() }
    }

    /// Parses `--route` into the request head that every row is sent with.
    fn head(&self) -> Outcome<Parts> {
        let request = match *self.route.split_whitespace().collect::<Vec<_>>() {
            [method, path] if path.starts_with('/') && !path.contains(['{', '*']) => {
                Request::builder().method(&*method.to_ascii_uppercase()).uri(path).body(()).ok()
            }
            _ => None,
        };
        let form = "--route is a method and a whole path, such as \"POST /v2/whatsapp/messages\"";
        request.map(|request| request.into_parts().0).ok_or_else(|| Failure::usage(form))
    }

    /// Loads the template, if there is one, and checks that it suits the file's type.
    pub fn source<'p>(&self, policy: &'p Policy) -> Outcome<Source<'p>> {
        let mut phones = policy.phone_pointers();
        if self.country.is_some() || policy.keys.iter().any(|key| key.format == KeyFormat::Phone) {
            phones.extend(["/to", "/from"].map(String::from));
        }
        phones.sort_unstable();
        phones.dedup();
        let mut template = self.template.as_deref().map(|path| load_template(path, &phones)).transpose()?;
        let id_column = self.id_column.as_deref().map(column_name);
        if let (Some(template), Some(name)) = (&mut template, &id_column) {
            // The table must have the id column even if no placeholder names it.
            template.column(name);
        }
        let extension = self.file.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        match (&*extension, &template) {
            ("csv" | "tsv" | "xlsx", None) => Err(Failure::usage("a table needs a --template")),
            ("jsonl" | "ndjson", Some(_)) => {
                Err(Failure::usage("a line of JSON Lines is a whole body, and takes no --template"))
            }
            _ => Ok(Source {
                path: self.file.clone(),
                sheet: self.sheet.clone(),
                template,
                id_column,
                country: self.country,
                phones,
                policy,
                head: self.head()?,
            }),
        }
    }

    /// The header that carries `PACELINE_API_KEY`. The map is empty if the policy has no auth header.
    pub fn credential(&self, policy: &Policy) -> Outcome<HeaderMap> {
        let Some(name) = &policy.auth.header else { return Ok(HeaderMap::new()) };
        let key = secrets::variable("PACELINE_API_KEY").or(self.upstream.sandbox.then(|| "sandbox".into()));
        let key = key.ok_or_else(|| Failure::usage("put the provider's key in PACELINE_API_KEY"))?;
        let value = Auth::header_value(name, &key, None)
            .ok_or_else(|| Failure::usage("PACELINE_API_KEY has characters that no header can carry"))?;
        Ok([(name.clone(), value)].into_iter().collect())
    }
}

fn load_template(path: &Path, phones: &[String]) -> Outcome<Template> {
    let template = std::fs::read_to_string(path).map_err(Into::into).and_then(|text| Template::parse(&text, phones));
    template
        .with_context(|| format!("cannot use the template {}", path.display()))
        .map_err(|error| Failure::usage(format!("{error:#}")))
}

//! `paceline queue`: a client of the admin API.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::{Client, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::exit::{Failure, Outcome, say};
use crate::secrets;
use crate::table::{cell, printable, table};

/// For the calls whose time grows with the queue.
const LONG_CALL: Duration = Duration::from_secs(6 * 3_600);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// The admin listener; that of `pace` is 127.0.0.1:8091. PACELINE_ADMIN_TOKEN is sent if it is set
    #[arg(long, global = true, env = "PACELINE_ADMIN", value_name = "ADDR", default_value = "127.0.0.1:8081")]
    admin: String,
    /// Print the API's JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show how many messages are in each state, and each sender's backlog (the default)
    Status,
    /// List messages, newest first
    List {
        /// Only those in this state
        #[arg(long, value_parser = ["waiting", "sending", "sent", "failed", "expired", "cancelled", "unknown"])]
        state: Option<String>,
        #[command(flatten)]
        lanes: Lanes,
        /// Only those with this externalId
        #[arg(long, value_name = "TEXT")]
        external_id: Option<String>,
        /// The next page: only those older than this message
        #[arg(long, value_name = "ID")]
        before: Option<String>,
        /// How many to list
        #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..=1000))]
        limit: u16,
    },
    /// Show one message, with its request and the upstream's reply
    Show { id: String },
    /// Send failed, expired or unknown messages again. An unknown one may then arrive twice
    Retry {
        #[arg(required = true)]
        ids: Vec<String>,
    },
    /// Withdraw waiting, failed or expired messages
    Cancel {
        #[arg(required = true)]
        ids: Vec<String>,
    },
    /// Say what became of an unknown message
    Resolve {
        id: String,
        #[arg(value_parser = ["sent", "failed"])]
        status: String,
        /// The provider's id for it
        #[arg(long, value_name = "ID")]
        provider_id: Option<String>,
    },
    /// Stop delivering, for all senders or some. Messages are still accepted
    Pause(Lanes),
    /// Deliver again, and probe a stopped sender or a halted account now
    Resume(Lanes),
    /// Give an account's messages to the new key in PACELINE_API_KEY
    Rekey {
        /// The account, as `paceline queue` shows it
        #[arg(long, value_name = "NAME")]
        account: String,
    },
    /// Copy the SQLite queue to a new file, while it runs. The copy starts paused
    Backup { file: PathBuf },
}

#[derive(clap::Args)]
struct Lanes {
    /// Only this account's
    #[arg(long)]
    account: Option<String>,
    /// Only this sender's
    #[arg(long)]
    sender: Option<String>,
}

struct Admin {
    client: Client,
    base: reqwest::Url,
}

impl Admin {
    fn new(address: &str) -> Result<Self> {
        let address = crate::args::address(address)
            .map_or_else(|_| address.trim_start_matches("http://").into(), |address| address.to_string());
        let base =
            format!("http://{}/api/queue", address.trim_end_matches('/')).parse().context("--admin is no address")?;
        Ok(Self { client: crate::args::local_client()?, base })
    }

    fn url(&self, path: &[&str]) -> reqwest::Url {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("it is an http URL").extend(path);
        url
    }

    async fn get(&self, path: &[&str], query: &[(&str, Option<String>)]) -> Result<Value> {
        let mut url = self.url(path);
        url.query_pairs_mut().extend_pairs(query.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))));
        self.call(self.client.get(url)).await
    }

    async fn post(&self, path: &[&str], body: &Value) -> Result<Value> {
        self.call(self.client.post(self.url(path)).body(body.to_string())).await
    }

    async fn call(&self, request: RequestBuilder) -> Result<Value> {
        let answer = serde_json::from_slice::<Value>(&self.send(request).await?.bytes().await?).ok();
        answer
            .filter(Value::is_object)
            .with_context(|| format!("{} is not paceline's admin listener", self.base.authority()))
    }

    /// A response that is no success is an error.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let request = secrets::variable("PACELINE_ADMIN_TOKEN").into_iter().fold(request, RequestBuilder::bearer_auth);
        let unreachable =
            |_| anyhow!("no paceline answers at {} (name its admin listener with --admin)", self.base.authority());
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let problem = serde_json::from_slice::<Value>(&response.bytes().await?).unwrap_or_default();
        Err(match problem["detail"].as_str() {
            Some(detail) => anyhow!("{}", printable(detail)),
            None => anyhow!("{} answered {status}, and may not be paceline's admin listener", self.base.authority()),
        })
    }

    /// The file appears whole or not at all, and only its owner can read it. Returns its size.
    async fn back_up(&self, path: &Path) -> Result<u64> {
        ensure!(!path.exists(), "it exists already");
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        let mut response = self.send(self.client.get(self.url(&["backup"])).timeout(LONG_CALL)).await?;
        let is_a_copy = response.headers().get("content-type").is_some_and(|kind| kind == "application/vnd.sqlite3");
        ensure!(is_a_copy, "{} is not paceline's admin listener", self.base.authority());
        while let Some(chunk) = response.chunk().await? {
            file.write_all(&chunk)?;
        }
        file.as_file().sync_all()?;
        let file = file.persist_noclobber(path)?;
        std::fs::File::open(folder)?.sync_all()?;
        Ok(file.metadata()?.len())
    }
}

pub async fn run(args: Args) -> Outcome {
    let admin = Admin::new(&args.admin)?;
    let print = |answer: Value, words: &dyn Fn(&Value) -> String| {
        say(if args.json { answer.to_string() } else { words(&answer) })
    };
    let changed = |message: &Value| format!("{} is {}", cell(&message["id"]), cell(&message["status"]));
    let action = args.action.unwrap_or(Action::Status);
    let verb = if matches!(action, Action::Retry { .. }) { "retry" } else { "cancel" };
    let switch = if matches!(action, Action::Pause(_)) { "pause" } else { "resume" };
    match action {
        Action::Status => {
            let mut status = admin.get(&["senders"], &[]).await?;
            status["counts"] = admin.get(&[], &[]).await?;
            print(status, &describe_status)
        }
        Action::List { state, lanes: Lanes { account, sender }, external_id, before, limit } => {
            let limit = Some(limit.to_string());
            let query = [
                ("state", state),
                ("account", account),
                ("sender", sender),
                ("externalId", external_id),
                ("before", before),
                ("limit", limit),
            ];
            print(admin.get(&["messages"], &query).await?, &describe_page)
        }
        Action::Show { id } => print(admin.get(&["messages", &id], &[]).await?, &|message| {
            let fields = message.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
            fields.map(|(name, value)| format!("{name:<11} {}", cell(value))).collect::<Vec<_>>().join("\n")
        }),
        Action::Retry { ids } | Action::Cancel { ids } => {
            for id in &ids {
                print(
                    admin
                        .post(&["messages", id, verb], &json!({}))
                        .await
                        .with_context(|| format!("cannot {verb} {id}"))?,
                    &changed,
                )?;
            }
            Ok(())
        }
        Action::Resolve { id, status, provider_id } => print(
            admin.post(&["messages", &id, "resolve"], &json!({ "status": status, "providerId": provider_id })).await?,
            &changed,
        ),
        Action::Pause(Lanes { account, sender }) | Action::Resume(Lanes { account, sender }) => {
            print(admin.post(&[switch], &json!({ "account": account, "sender": sender })).await?, &describe_pauses)
        }
        Action::Rekey { account } => {
            let key = secrets::variable("PACELINE_API_KEY")
                .ok_or_else(|| Failure::usage("put the new key in PACELINE_API_KEY"))?;
            let body = json!({ "account": account, "credential": key }).to_string();
            let answer = admin.call(admin.client.post(admin.url(&["rekey"])).body(body).timeout(LONG_CALL)).await?;
            let left = answer["left"].as_u64().unwrap_or(0);
            print(answer, &describe_rekey)?;
            if left > 0 {
                return Err(anyhow!("{left} messages were on their way or behind one that was; run this again").into());
            }
            Ok(())
        }
        Action::Backup { file } => {
            let bytes = admin.back_up(&file).await.with_context(|| format!("cannot back up to {}", file.display()))?;
            print(json!({ "file": file.to_string_lossy(), "bytes": bytes }), &|copy| {
                format!(
                    "{} has the queue, in {bytes} bytes. To open it you also need PACELINE_SECRET, or else the file \
                     `secret` from the state folder.",
                    cell(&copy["file"])
                )
            })
        }
    }
}

fn describe_rekey(answer: &Value) -> String {
    let (moved, account) = (&answer["moved"], cell(&answer["account"]));
    let mut lines = vec![format!("Messages moved to the new key: {moved}. That key's account is {account}.")];
    if answer["checked"] != true {
        lines.push(format!("The key could not be checked. If it is wrong, run this again with --account {account}."));
    }
    for earlier in answer["movedBeforeTo"].as_array().into_iter().flatten().map(cell) {
        lines.push(format!("An earlier rekey moved this account's messages. To move those, use --account {earlier}."));
    }
    lines.join("\n")
}

fn describe_status(status: &Value) -> String {
    let mut backlogs = status["senders"].clone();
    for hold in backlogs.as_array_mut().into_iter().flatten().map(|backlog| &mut backlog["heldBy"]) {
        if let Some(state) = hold["state"].as_str() {
            *hold = hold["reason"].as_str().map_or(state.into(), |reason| format!("{state}: {reason}")).into();
        }
    }
    let states =
        ["waiting", "sending", "sent", "failed", "expired", "cancelled", "unknown"].map(|state| (state, state));
    let senders = [
        ("account", "account"),
        ("sender", "sender"),
        ("route", "route"),
        ("backlog", "backlog"),
        ("held by", "heldBy"),
    ];
    let parts = [
        table(&states, &json!([status["counts"]])),
        table(&senders, &backlogs),
        Some(describe_pauses(status)),
        status["restored"].as_str().map(|reason| format!("It is paused because {}.", printable(reason))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

fn describe_page(page: &Value) -> String {
    let columns = [
        ("id", "id"),
        ("state", "status"),
        ("sender", "sender"),
        ("externalId", "externalId"),
        ("accepted", "createTime"),
        ("note", "note"),
    ];
    let more = page["next"].as_str().map(|id| format!("\n\nFor the next page, add --before {id}")).unwrap_or_default();
    table(&columns, &page["messages"]).unwrap_or_else(|| "No messages.".into()) + &more
}

fn describe_pauses(answer: &Value) -> String {
    let which = |pause: &Value, name: &str| {
        if pause[name].is_null() { format!("every {name}") } else { format!("the {name} {}", cell(&pause[name])) }
    };
    let pauses = answer["paused"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|pause| format!("Paused: {} of {}.", which(pause, "sender"), which(pause, "account")));
    pauses.reduce(|all, next| all + "\n" + &next).unwrap_or_else(|| "Nothing is paused.".into())
}

//! `paceline queue`: inspects and operates the queue of a running gateway, through its admin API.

mod client;
mod output;

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use paceline_queue::api::{MessageDetail, MessagePage, MessageQuery, Pauses, RekeyRequest, Resolution};
use paceline_queue::message::{Selection, State};

use self::client::AdminClient;
use self::output::{Backup, Changed, Output, QueueStatus};
use crate::exit::{Failure, Outcome, note, say};
use crate::secrets;
use crate::table::printable;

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
        #[arg(long, value_parser = one_of(&State::ALL))]
        state: Option<State>,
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
        #[arg(value_parser = one_of(&[State::Sent, State::Failed]))]
        status: State,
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

impl From<Lanes> for Selection {
    fn from(Lanes { account, sender }: Lanes) -> Self {
        Self { account, sender }
    }
}

/// Parses the name of one of `states`, and lists the names in the help.
fn one_of(states: &[State]) -> impl TypedValueParser<Value = State> + use<> {
    PossibleValuesParser::new(states.iter().map(|state| state.name())).try_map(|name| name.parse::<State>())
}

fn print(output: &impl Output, as_json: bool) -> Outcome {
    say(if as_json { serde_json::json!(output).to_string() } else { output.text() })
}

/// Calls `verb` on each message in turn. A failure is reported, and does not keep the others from being tried.
async fn change_each(admin: &AdminClient, verb: &str, ids: &[String], as_json: bool) -> Outcome {
    let mut outcome = Ok(());
    for id in ids {
        match admin.trigger(&["messages", id, verb]).await {
            Ok(message) => print(&Changed(message), as_json)?,
            Err(error) => {
                note(format_args!("error: cannot {verb} {}: {error:#}", printable(id)));
                outcome = Err(Failure::Reported(1));
            }
        }
    }
    outcome
}

pub async fn run(Args { action, admin, json }: Args) -> Outcome {
    let admin = AdminClient::new(&admin)?;
    match action.unwrap_or(Action::Status) {
        Action::Status => {
            let backlogs = admin.get(&["senders"], &()).await?;
            let counts = admin.get(&[], &()).await?;
            print(&QueueStatus { backlogs, counts }, json)
        }
        Action::List { state, lanes: Lanes { account, sender }, external_id, before, limit } => {
            let query = MessageQuery { state, account, sender, external_id, before, limit: Some(limit.into()) };
            print(&admin.get::<MessagePage>(&["messages"], &query).await?, json)
        }
        Action::Show { id } => print(&admin.get::<MessageDetail>(&["messages", &id], &()).await?, json),
        Action::Retry { ids } => change_each(&admin, "retry", &ids, json).await,
        Action::Cancel { ids } => change_each(&admin, "cancel", &ids, json).await,
        Action::Resolve { id, status, provider_id } => {
            let message = admin.post(&["messages", &id, "resolve"], &Resolution { status, provider_id }).await?;
            print(&Changed(message), json)
        }
        Action::Pause(lanes) => print(&admin.post::<Pauses>(&["pause"], &Selection::from(lanes)).await?, json),
        Action::Resume(lanes) => print(&admin.post::<Pauses>(&["resume"], &Selection::from(lanes)).await?, json),
        Action::Rekey { account } => {
            let credential = secrets::variable("PACELINE_API_KEY")
                .ok_or_else(|| Failure::usage("put the new key in PACELINE_API_KEY"))?;
            let result = admin.rekey(&RekeyRequest { account, credential }).await?;
            print(&result, json)?;
            let left = result.left;
            if left > 0 {
                return Err(anyhow!("{left} messages were on their way or behind one that was; run this again").into());
            }
            Ok(())
        }
        Action::Backup { file } => {
            let bytes = admin.back_up(&file).await.with_context(|| format!("cannot back up to {}", file.display()))?;
            print(&Backup { file: file.to_string_lossy().into(), bytes }, json)
        }
    }
}

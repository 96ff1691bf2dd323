//! What the tests share: the binary as a child process, a scripted upstream, the stores, and sample messages.

mod asserts;
mod campaign;
mod process;
mod program;
mod stores;
mod upstream;

use std::net::SocketAddr;
use std::time::Duration;

pub(crate) use asserts::{assert_contains, assert_lacks};
pub use asserts::{assert_exits, check_contains};
pub use campaign::{Campaign, sheet};
pub use paceline_test_support::{SmallDisk, free_port, signal as send_signal};
pub use process::{Paceline, Reply, Setup, command, run};
pub use program::{project_file, serve_with, spawn};
use serde_json::{Value, json};
pub use stores::{SECRET, Stores, on_both_stores};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
pub use upstream::{Answer, Seen, Upstream};

pub const KEY: &str = "test-key-5c1d7e90aa";
pub const PRESET: &str = "preset = 'ycloud'\n";
/// For tests that write to one recipient more often than Meta allows.
pub const WITHOUT_PAIR_RATE: &str = "preset = 'ycloud'\nquotas.whatsapp_pair_rate = { per = [], limits = [] }\n";
pub const SENDER: &str = "+15550100001";
pub const QUEUED: &str = "/v2/whatsapp/messages";
pub const DIRECT: &str = "/v2/whatsapp/messages/sendDirectly";

/// One quota for each credential over every path. A sliding window has no boundary for a test to run into.
pub fn hourly(quantity: u32) -> String {
    format!(
        "auth.header = 'X-API-Key'\nroutes.'/*'.enforce = ['api']\nquotas.api.per = ['account']\n\
         quotas.api.limits = [{{ rate = '{quantity}/h', algorithm = 'sliding_window' }}]\n"
    )
}

/// A WhatsApp text to the numbered recipient, whose `externalId` is `m{number}`.
pub fn message(number: usize) -> Value {
    let to = format!("+1555020{number:04}");
    let id = format!("m{number}");
    json!({ "from": SENDER, "to": to, "type": "text", "text": { "body": "hello" }, "externalId": id })
}

/// Like [`message`], but from the numbered sender.
pub fn message_from(sender: usize, number: usize) -> Value {
    let mut message = message(number);
    message["from"] = format!("+1555030{sender:04}").into();
    message
}

/// The name of the account that is known only by `key`.
pub fn account_of(key: &str) -> String {
    format!("key_{}", hex::encode(&ring::digest::digest(&ring::digest::SHA256, key.as_bytes()).as_ref()[..16]))
}

/// Fails the test if `condition` does not come true within a generous time.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    for _ in 0..3_000 {
        if condition().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("never happened: {what}");
}

/// Writes bytes to a new connection.
pub async fn connect(address: SocketAddr, bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(bytes.as_bytes()).await.unwrap();
    stream
}

/// Reads until `end` has arrived or the connection closes.
pub async fn read_until(stream: &mut TcpStream, end: &str) -> String {
    let mut text = Vec::new();
    let read = async {
        while let Ok(byte) = stream.read_u8().await {
            text.push(byte);
            if !end.is_empty() && text.ends_with(end.as_bytes()) {
                break;
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(30), read).await.expect("an answer in time");
    String::from_utf8(text).unwrap()
}

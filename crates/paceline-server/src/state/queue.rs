//! Opens the embedded queue in the state folder: its SQLite database, and the secret that seals its messages' headers.
//!
//! If the environment gives no secret, one is generated beside a new database. A secret is never generated for an
//! existing database, because a new secret could not unseal the stored messages.

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result, bail};
use paceline_engine::Clock;
use paceline_queue::store::sqlite::Sqlite;
use paceline_queue::{Queue, Secret};

use super::{StateFolder, write_durably};

const QUEUE_FILE: &str = "queue.db";

impl StateFolder {
    /// Opens or creates the embedded queue. Without `secret`, uses the secret in the state folder.
    pub async fn open_queue(&self, secret: Option<Secret>) -> Result<Queue> {
        let secret = match secret {
            Some(secret) => secret,
            None => self.read_or_create_secret()?,
        };
        let path = self.file(QUEUE_FILE);
        let store = Sqlite::open(&path, &secret.check(), Clock::default())
            .with_context(|| format!("cannot open the queue {}, and left it as it is", path.display()))?;
        Ok(Queue::new(Box::new(store), secret).await?)
    }

    /// Returns how many messages the embedded queue has yet to send, or zero if there is no embedded queue.
    pub fn queue_backlog(&self) -> Result<u64> {
        let path = self.file(QUEUE_FILE);
        Ok(if path.exists() { Sqlite::count_backlog(&path)? } else { 0 })
    }

    fn read_or_create_secret(&self) -> Result<Secret> {
        let path = self.file("secret");
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && self.file(QUEUE_FILE).exists() => {
                bail!(
                    "the queue {} was sealed with a PACELINE_SECRET, or with a file `secret` that is not beside it; \
                     set the variable or put the file back",
                    self.file(QUEUE_FILE).display()
                )
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let text = Secret::generate();
                write_durably(&path, text.as_bytes()).map(|()| text)
            }
            read => read,
        };
        let text = text.with_context(|| format!("cannot keep a secret in {}", path.display()))?;
        Secret::new(text.trim()).with_context(|| format!("the secret {} is damaged: it is too short", path.display()))
    }
}

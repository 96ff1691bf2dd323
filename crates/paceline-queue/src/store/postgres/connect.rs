//! Connects to the database, and brings the schema up to date.
//!
//! Every connection gets the same session settings, and every wait outside a migration has a time-out, so that a
//! database which hangs shows as an error.

use std::time::Duration;

use deadpool_postgres::{Hook, HookError, Manager, Object, Pool};
use rustls::{ClientConfig, RootCertStore};
use tokio_postgres::{AsyncMessage, Client};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Url;
use crate::store::{Result, StoreError};

const VERSION: i32 = 3;
/// The migrations, in order. The first takes the tables from version 1 to version 2.
const MIGRATIONS: [&str; 2] = [include_str!("from-1.sql"), include_str!("from-2.sql")];

/// The client's time-out. It is longer than `statement_timeout`, so that the server rolls a slow statement back before
/// the client gives up and is left in doubt.
const TIMEOUT: Duration = Duration::from_secs(6);
/// The number of pooled connections. The writer has one more of its own.
const POOL_SIZE: usize = 4;

/// The settings of every session. A queue's tables swing between empty and huge faster than statistics follow, so the
/// planner is left no choice but the indexes. Commits are synchronous whatever the database's default, because a reply
/// must mean that the message is on disk.
const SESSION: &str = "
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET jit = off; SET plan_cache_mode = force_generic_plan; SET statement_timeout = '5s';
    SET default_transaction_isolation = 'read committed'; SET idle_in_transaction_session_timeout = '5s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

impl From<tokio_postgres::Error> for StoreError {
    fn from(error: tokio_postgres::Error) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |&error| error.source());
        let message: String = match error.as_db_error() {
            Some(db_error) => db_error.message().into(),
            None => causes.map(ToString::to_string).collect::<Vec<_>>().join(": "),
        };
        Self::new(message).caused_by(error)
    }
}

pub(super) async fn with_timeout<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, work).await.map_err(|_| StoreError::new("the database does not answer"))?
}

/// Returns TLS settings that trust no server. The driver needs TLS settings even when it is told not to use them.
#[expect(deprecated, reason = "it is the provider that the binary is built with")]
fn empty_trust_store() -> ClientConfig {
    let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().expect("ring has them all");
    builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth()
}

/// The database's address, and a pool of connections to it.
#[derive(Clone)]
pub(super) struct Database {
    url: Url,
    tls: MakeRustlsConnect,
    pool: Pool,
}

impl Database {
    pub fn new(url: Url, tls: Option<ClientConfig>) -> Self {
        let tls = MakeRustlsConnect::new(tls.unwrap_or_else(empty_trust_store));
        let prepare = Hook::async_fn(|client, _| {
            Box::pin(async move { client.batch_execute(SESSION).await.map_err(HookError::Backend) })
        });
        let pool =
            Pool::builder(Manager::new(url.config.clone(), tls.clone())).max_size(POOL_SIZE).post_create(prepare);
        Self { url, tls, pool: pool.build().expect("it has no time-outs, which would need a runtime") }
    }

    /// Opens a connection outside the pool. `on_notification` is given each notification's payload, and `None` when the
    /// connection closes.
    pub async fn connect(&self, mut on_notification: impl FnMut(Option<&str>) + Send + 'static) -> Result<Client> {
        let (client, mut connection) = self.url.config.connect(self.tls.clone()).await?;
        tokio::spawn(async move {
            while let Some(Ok(message)) = std::future::poll_fn(|cx| connection.poll_message(cx)).await {
                if let AsyncMessage::Notification(notification) = message {
                    on_notification(Some(notification.payload()));
                }
            }
            drop(connection);
            on_notification(None);
        });
        client.batch_execute(SESSION).await?;
        Ok(client)
    }

    /// Runs one statement on the pool.
    pub async fn query(&self, sql: &str, values: &super::Values) -> Result<Vec<tokio_postgres::Row>> {
        let get = async {
            self.pool.get().await.map_err(|error| match error {
                deadpool_postgres::PoolError::Backend(error) => error.into(),
                other => StoreError::wrap(other),
            })
        };
        let client = with_timeout(get).await?;
        let rows = with_timeout(async {
            let values = values.iter().map(|value| &**value as _).collect::<Vec<_>>();
            Ok(client.query(&client.prepare_cached(sql).await?, &values).await?)
        });
        let rows = rows.await;
        if rows.is_err() {
            // The connection may be broken or still busy, so it is closed and does not go back to the pool.
            drop(Object::take(client));
        }
        rows
    }

    /// Creates or migrates the schema, under an advisory lock so that nodes which start together take turns. A database
    /// with another secret, another fleet or a newer format is left untouched.
    pub async fn migrate(&self, fleet: &str, check: &[u8]) -> Result<()> {
        let mut client = with_timeout(self.connect(|_| {})).await?;
        let transaction = client.transaction().await?;
        transaction
            .batch_execute("SET LOCAL statement_timeout = 0; SELECT pg_advisory_xact_lock(1885430629, 0)")
            .await?;
        let exists = "SELECT FROM pg_tables WHERE schemaname = 'paceline' AND tablename = 'meta'";
        let stored = match transaction.query_opt(exists, &[]).await? {
            Some(_) => {
                Some(transaction.query_one("SELECT version, fleet, secret_check FROM paceline.meta", &[]).await?)
            }
            None => None,
        };
        let version = stored.as_ref().map_or(0, |meta| meta.get(0));
        if version > VERSION {
            return Err(StoreError::newer_format(version, VERSION));
        }
        if stored.as_ref().is_some_and(|meta| meta.get::<_, &[u8]>(2) != check) {
            return Err(StoreError::other_secret());
        }
        if let Some(theirs) = stored.as_ref().map(|meta| meta.get::<_, &str>(1)).filter(|theirs| *theirs != fleet) {
            let cause = format!(
                "it holds the queue of {theirs}, whose messages {fleet} must not deliver; use another database"
            );
            return Err(StoreError::new(cause));
        }
        // A role may own the schema without the right to create one.
        if transaction.query_opt("SELECT FROM pg_namespace WHERE nspname = 'paceline'", &[]).await?.is_none() {
            transaction.batch_execute("CREATE SCHEMA paceline").await?;
        }
        if version < VERSION {
            let steps = if version == 0 { &[include_str!("tables.sql")] } else { &MIGRATIONS[version as usize - 1..] };
            for step in steps.iter().chain([&include_str!("functions.sql")]) {
                transaction.batch_execute(step).await?;
            }
        }
        if stored.is_none() {
            transaction.execute("INSERT INTO paceline.meta VALUES (0, $1, $2)", &[&check, &fleet]).await?;
        }
        transaction.execute("UPDATE paceline.meta SET version = $1 WHERE version < $1", &[&VERSION]).await?;
        Ok(transaction.commit().await?)
    }
}

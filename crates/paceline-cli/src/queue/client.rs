//! The HTTP client for the admin API's calls under `/api/queue`.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use paceline_queue::api::{RekeyRequest, RekeyResult};
use reqwest::{Client, RequestBuilder, Response, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::secrets;
use crate::table::printable;

/// The time-out of the calls whose time grows with the queue.
const LONG_TIMEOUT: Duration = Duration::from_secs(6 * 3_600);

pub struct AdminClient {
    http: Client,
    base: Url,
}

impl AdminClient {
    /// Makes a client for the admin listener at `address`, which is a port, a host and port, or an `http` URL.
    pub fn new(address: &str) -> Result<Self> {
        let address = crate::args::address(address)
            .map_or_else(|_| address.trim_start_matches("http://").into(), |address| address.to_string());
        let base =
            format!("http://{}/api/queue", address.trim_end_matches('/')).parse().context("--admin is no address")?;
        Ok(Self { http: crate::args::local_client()?, base })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &impl Serialize) -> Result<T> {
        self.call(self.http.get(self.url(path)).query(query)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T> {
        self.call(self.http.post(self.url(path)).body(serde_json::to_vec(body)?)).await
    }

    /// Posts to a call that takes no body.
    pub async fn trigger<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        self.call(self.http.post(self.url(path))).await
    }

    pub async fn rekey(&self, request: &RekeyRequest) -> Result<RekeyResult> {
        let body = serde_json::to_vec(request)?;
        self.call(self.http.post(self.url(&["rekey"])).body(body).timeout(LONG_TIMEOUT)).await
    }

    /// Downloads a copy of the queue to `path`, and returns its size. The file appears whole or not at all, and only its
    /// owner can read it.
    pub async fn back_up(&self, path: &Path) -> Result<u64> {
        ensure!(!path.exists(), "it exists already");
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        let mut response = self.send(self.http.get(self.url(&["backup"])).timeout(LONG_TIMEOUT)).await?;
        let is_a_copy = response.headers().get("content-type").is_some_and(|kind| kind == "application/vnd.sqlite3");
        ensure!(is_a_copy, self.wrong_server());
        while let Some(chunk) = response.chunk().await? {
            file.write_all(&chunk)?;
        }
        file.as_file().sync_all()?;
        let file = file.persist_noclobber(path)?;
        std::fs::File::open(folder)?.sync_all()?;
        Ok(file.metadata()?.len())
    }

    fn url(&self, path: &[&str]) -> Url {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("the base is an http URL").extend(path);
        url
    }

    async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let body = self.send(request).await?.bytes().await?;
        serde_json::from_slice(&body).map_err(|_| self.wrong_server())
    }

    /// Sends a request with the admin token, and turns any response but a success into an error.
    async fn send(&self, mut request: RequestBuilder) -> Result<Response> {
        if let Some(token) = secrets::variable("PACELINE_ADMIN_TOKEN") {
            request = request.bearer_auth(token);
        }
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

    fn wrong_server(&self) -> Error {
        anyhow!("{} is not paceline's admin listener", self.base.authority())
    }
}

//! Downloading a copy of the embedded queue.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use tokio_util::io::ReaderStream;

use super::AdminError;
use crate::node::Node;

/// Downloads a copy of the SQLite queue.
///
/// The queue goes on working meanwhile. A gateway that opens the copy starts paused.
#[utoipa::path(get, path = "/api/queue/backup", responses(
    (status = OK, description = "The copy.", content_type = "application/vnd.sqlite3"),
))]
pub(super) async fn download_backup(State(node): State<Arc<Node>>) -> Result<Response, AdminError> {
    let failed = |cause: &dyn std::fmt::Display| {
        let detail = format!("The copy could not be made: {cause}. It needs room in the gateway's TMPDIR.");
        AdminError::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    };
    // The copy goes in TMPDIR, because it might fill the queue's own disk. In a read-only container, the state folder
    // is the only place to write.
    let folder = tempfile::tempdir().or_else(|_| tempfile::tempdir_in(&node.state_folder));
    let folder = folder.map_err(|error| failed(&error))?;
    let path = folder.path().join("queue.db");
    if !node.queue.store.back_up(path.clone()).await.map_err(|error| failed(&error))? {
        let detail = "This queue is in PostgreSQL. Back it up with pg_dump, and start with --paused after a restore.";
        return Err(AdminError::new(StatusCode::CONFLICT, detail));
    }
    // The open file outlives its folder, so nothing is left behind however the download ends.
    let file = tokio::fs::File::open(&path).await.map_err(|error| failed(&error))?;
    let length = file.metadata().await.map_err(|error| failed(&error))?.len();
    let headers = [(CONTENT_TYPE, "application/vnd.sqlite3".into()), (CONTENT_LENGTH, length.to_string())];
    Ok((headers, Body::from_stream(ReaderStream::with_capacity(file, 256 << 10))).into_response())
}

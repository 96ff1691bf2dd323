//! What an HTTP/2 upstream's ways of ending a stream say about whether it acted (RFC 9113, section 8.7).

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::harness::*;

const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;

const NO_ERROR: u32 = 0;
const INTERNAL_ERROR: u32 = 2;
const REFUSED_STREAM: u32 = 7;

fn frame(kind: u8, stream: u32, words: &[u32]) -> Vec<u8> {
    let rest = [stream].into_iter().chain(words.iter().copied()).flat_map(u32::to_be_bytes);
    [0, 0, 4 * words.len() as u8, kind, 0].into_iter().chain(rest).collect()
}

/// Ends the first connection with `ending` once a message has arrived on it, and serves the later ones properly.
async fn upstream_that_first_says(listener: TcpListener, ending: Vec<u8>) -> Upstream {
    let (mut stream, mut read) = (listener.accept().await.unwrap().0, Vec::new());
    stream.write_all(&frame(SETTINGS, 0, &[])).await.unwrap();
    while !read.ends_with(b"externalId") {
        read.push(stream.read_u8().await.unwrap());
    }
    let upstream = Upstream::on(listener, None);
    stream.write_all(&ending).await.unwrap();
    stream.shutdown().await.unwrap();
    // Closing with bytes unread would reset the connection, and the ending might be lost.
    tokio::spawn(async move { stream.read_to_end(&mut read).await });
    upstream
}

#[tokio::test]
async fn a_post_is_sent_again_only_if_its_stream_was_certainly_not_processed() {
    for (ending, expected) in [
        (frame(RST_STREAM, 1, &[REFUSED_STREAM]), (200, "", 1)),
        (frame(GOAWAY, 0, &[0, NO_ERROR]), (200, "", 1)),
        (frame(RST_STREAM, 1, &[INTERNAL_ERROR]), (502, "unknown", 0)),
        (frame(RST_STREAM, 1, &[NO_ERROR]), (502, "unknown", 0)),
        (frame(GOAWAY, 0, &[1, NO_ERROR]), (502, "unknown", 0)),
        (frame(GOAWAY, 0, &[1, INTERNAL_ERROR]), (502, "unknown", 0)),
        (frame(GOAWAY, 0, &[1, REFUSED_STREAM]), (502, "unknown", 0)),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let proxy = Setup::new("pace", &format!("{PRESET}upstream.http2 = true"), &url).start().await;
        let (reply, upstream) =
            tokio::join!(proxy.post(DIRECT, &message(0)), upstream_that_first_says(listener, ending.clone()));
        assert_eq!((reply.status, reply.header("paceline-outcome"), upstream.posts().len()), expected, "{ending:?}");
    }
}

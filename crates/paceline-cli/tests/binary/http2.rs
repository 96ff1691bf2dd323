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

/// An HTTP/2 frame without flags, whose payload is these 32-bit words.
fn frame(kind: u8, stream: u32, words: &[u32]) -> Vec<u8> {
    let rest = [stream].into_iter().chain(words.iter().copied()).flat_map(u32::to_be_bytes);
    [0, 0, 4 * words.len() as u8, kind, 0].into_iter().chain(rest).collect()
}

/// Ends the first connection with `ending` once a message has arrived on it, and serves the later ones properly.
async fn upstream_that_first_says(listener: TcpListener, ending: Vec<u8>) -> Upstream {
    let mut stream = listener.accept().await.unwrap().0;
    let mut read = Vec::new();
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

/// Posts through `pace` to an upstream that ends the first attempt with `ending`.
async fn post_that_meets(ending: &[u8]) -> (Reply, Upstream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let proxy = Setup::new("pace", &format!("{PRESET}upstream.http2 = true"), &url).start().await;
    tokio::join!(proxy.post(DIRECT, &message(0)), upstream_that_first_says(listener, ending.to_vec()))
}

#[tokio::test]
async fn a_post_is_sent_again_if_its_stream_was_certainly_not_processed() {
    for (case, ending) in [
        ("RST_STREAM with REFUSED_STREAM", frame(RST_STREAM, 1, &[REFUSED_STREAM])),
        ("GOAWAY before the stream", frame(GOAWAY, 0, &[0, NO_ERROR])),
    ] {
        let (reply, upstream) = post_that_meets(&ending).await;
        assert_eq!(reply.status, 200, "{case}");
        assert_eq!(reply.header("paceline-outcome"), "", "{case}");
        assert_eq!(upstream.posts().len(), 1, "{case}");
    }
}

#[tokio::test]
async fn a_post_is_unknown_and_not_sent_again_if_its_stream_may_have_been_processed() {
    for (case, ending) in [
        ("RST_STREAM with INTERNAL_ERROR", frame(RST_STREAM, 1, &[INTERNAL_ERROR])),
        ("RST_STREAM with NO_ERROR", frame(RST_STREAM, 1, &[NO_ERROR])),
        ("GOAWAY with NO_ERROR", frame(GOAWAY, 0, &[1, NO_ERROR])),
        ("GOAWAY with INTERNAL_ERROR", frame(GOAWAY, 0, &[1, INTERNAL_ERROR])),
        ("GOAWAY with REFUSED_STREAM", frame(GOAWAY, 0, &[1, REFUSED_STREAM])),
    ] {
        let (reply, upstream) = post_that_meets(&ending).await;
        assert_eq!(reply.status, 502, "{case}");
        assert_eq!(reply.header("paceline-outcome"), "unknown", "{case}");
        assert_eq!(upstream.posts().len(), 0, "{case}");
    }
}

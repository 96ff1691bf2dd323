//! A minimal HTTP/1.1 client and server on loopback. They have no pooling and no retries, so a benchmark controls
//! exactly which requests are made.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinHandle;

/// One keep-alive connection.
pub struct Connection(SendRequest<Full<Bytes>>);

impl Connection {
    pub async fn open(port: u16) -> Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port)).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// Posts a body, and returns the response's status.
    pub async fn post(&mut self, path: &str, body: Bytes) -> Result<u16> {
        Ok(self.call("POST", path, body).await?.0)
    }

    /// Makes a request, and returns the response's status and body.
    pub async fn call(&mut self, method: &str, path: &str, body: Bytes) -> Result<(u16, Bytes)> {
        let request =
            Request::builder().method(method).uri(path).header("host", "localhost").header("x-api-key", "bench");
        self.0.ready().await?;
        let response = self.0.send_request(request.body(body.into())?).await?;
        Ok((response.status().as_u16(), response.into_body().collect().await?.to_bytes()))
    }
}

/// Starts a server that answers each request with `status()` after `latency`. Returns the server's port and its task.
pub async fn serve(
    latency: Duration,
    status: impl Fn() -> u16 + Clone + Send + Sync + 'static,
) -> Result<(u16, JoinHandle<()>)> {
    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let listener = socket.listen(4_096)?;
    let service = service_fn(move |request: Request<Incoming>| {
        let status = status();
        async move {
            let mut body = request.into_body();
            while let Some(Ok(_)) = body.frame().await {}
            if !latency.is_zero() {
                tokio::time::sleep(latency).await;
            }
            let response =
                Response::builder().status(status).body(Full::new(Bytes::from(r#"{"id":"0123456789abcdef"}"#)));
            Ok::<_, Infallible>(response.expect("a valid status"))
        }
    });
    let port = listener.local_addr()?.port();
    let accept = async move {
        while let Ok((stream, _)) = listener.accept().await {
            _ = stream.set_nodelay(true);
            tokio::spawn(Builder::new().serve_connection(TokioIo::new(stream), service.clone()));
        }
    };
    Ok((port, tokio::spawn(accept)))
}

//! A mock of the provider's API, which records every request and answers from a script.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// A request as it reached the upstream.
#[derive(Clone)]
pub struct Seen {
    pub head: Parts,
    pub body: Bytes,
}

impl Seen {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn header(&self, name: &str) -> &str {
        self.head.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

/// What the upstream does with a request.
#[derive(Clone)]
pub struct Answer {
    /// `None` closes the connection.
    response: Option<Response<Bytes>>,
    delay: Duration,
}

impl Answer {
    pub fn json(status: u16, body: &Value) -> Self {
        let response = Response::builder().status(status).header("content-type", "application/json");
        Self { response: Some(response.body(body.to_string().into()).unwrap()), delay: Duration::ZERO }
    }

    /// A 200 with any body.
    pub fn bytes(content_type: &str, body: impl Into<Bytes>) -> Self {
        let response = Response::builder().header("content-type", content_type);
        Self { response: Some(response.body(body.into()).unwrap()), delay: Duration::ZERO }
    }

    pub fn ok() -> Self {
        Self::json(200, &json!({ "id": format!("up{:016x}", fastrand::u64(..)), "status": "accepted" }))
    }

    pub fn status(status: u16) -> Self {
        Self::json(status, &json!({}))
    }

    /// YCloud's own refusal.
    pub fn error(status: u16, code: &str) -> Self {
        Self::json(status, &json!({ "error": { "status": status, "code": code } }))
    }

    /// An ingress's refusal.
    pub fn page(status: u16) -> Self {
        let response = Response::builder().status(status).header("content-type", "text/html");
        Self { response: Some(response.body("<html>default backend</html>".into()).unwrap()), delay: Duration::ZERO }
    }

    pub fn hang_up() -> Self {
        Self { response: None, delay: Duration::ZERO }
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.response.as_mut().unwrap().headers_mut().append(name, value.parse().unwrap());
        self
    }

    pub fn after_millis(self, millis: u64) -> Self {
        Self { delay: Duration::from_millis(millis), ..self }
    }
}

type Script = Box<dyn FnMut(&Seen) -> Answer + Send>;

/// The requests so far, and the script that answers the next.
struct MockState {
    requests: Vec<Seen>,
    script: Script,
}

/// A scripted server that speaks HTTP/1.1 and HTTP/2.
#[derive(Clone)]
pub struct Upstream {
    pub url: String,
    state: Arc<Mutex<MockState>>,
}

impl Upstream {
    pub async fn start() -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), None)
    }

    pub fn on(listener: TcpListener, tls: Option<TlsAcceptor>) -> Self {
        let url = format!("http{}://{}", if tls.is_some() { "s" } else { "" }, listener.local_addr().unwrap());
        let state = MockState { requests: Vec::new(), script: Box::new(|_| Answer::ok()) };
        let upstream = Self { url, state: Arc::new(Mutex::new(state)) };
        let this = upstream.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                match &tls {
                    Some(tls) => {
                        if let Ok(stream) = tls.accept(stream).await {
                            tokio::spawn(this.clone().serve(stream));
                        }
                    }
                    None => {
                        tokio::spawn(this.clone().serve(stream));
                    }
                }
            }
        });
        upstream
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let service = hyper::service::service_fn(|request| self.clone().answer(request));
        _ = auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await;
    }

    async fn answer(self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, &'static str> {
        let (head, body) = request.into_parts();
        let seen = Seen { head, body: body.collect().await.map_err(|_| "cut short")?.to_bytes() };
        let answer = {
            let mut state = self.state.lock().unwrap();
            state.requests.push(seen.clone());
            (state.script)(&seen)
        };
        if !answer.delay.is_zero() {
            tokio::time::sleep(answer.delay).await;
        }
        answer.response.map(|response| response.map(Full::new)).ok_or("hanging up")
    }

    pub fn script(&self, script: impl FnMut(&Seen) -> Answer + Send + 'static) {
        self.state.lock().unwrap().script = Box::new(script);
    }

    /// Gives these answers in turn, and 200 from then on.
    pub fn answers(&self, answers: impl IntoIterator<Item = Answer>) {
        let mut answers = Vec::from_iter(answers).into_iter();
        self.script(move |_| answers.next().unwrap_or_else(Answer::ok));
    }

    /// How many requests other than POSTs have arrived, such as calls of `auth.verify`.
    pub fn probes(&self) -> usize {
        self.state.lock().unwrap().requests.iter().filter(|seen| seen.head.method != "POST").count()
    }

    pub fn posts(&self) -> Vec<Seen> {
        self.seen().into_iter().filter(|seen| seen.head.method == "POST").collect()
    }

    /// The `externalId` of every POST, in order of arrival.
    pub fn external_ids(&self) -> Vec<String> {
        self.posts().iter().map(|seen| seen.json()["externalId"].as_str().unwrap().into()).collect()
    }

    /// The path of every request, in order of arrival.
    pub fn paths(&self) -> Vec<String> {
        self.seen().iter().map(|seen| seen.head.uri.path().into()).collect()
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state.lock().unwrap().requests.clone()
    }
}

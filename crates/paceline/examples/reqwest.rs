//! This example is a reqwest client that stays inside YCloud's limits. The client calls a local gateway's sandbox, so
//! no message is really sent:
//!
//! ```sh
//! cargo run --release -- serve --preset ycloud --sandbox
//! cargo run -p paceline --features reqwest --example reqwest
//! ```

use std::error::Error;

use paceline::reqwest::Pace;
use tokio::task::JoinSet;

/// Sends 120 messages at once from a number that is allowed 80 a second, and counts the successes.
async fn send_all(base_url: &str) -> Result<usize, Box<dyn Error>> {
    let policy = paceline::parse_policy(r#"preset = "ycloud""#)?;
    let client = Pace::from_policy(policy).client(reqwest::Client::builder().no_proxy())?;

    let mut sends = JoinSet::new();
    for number in 0..120 {
        let message =
            format!(r#"{{"from":"+15550100001","to":"+1555020{number:04}","type":"text","text":{{"body":"Hi"}}}}"#);
        let request = client.post(format!("{base_url}/v2/whatsapp/messages/sendDirectly"));
        sends.spawn(request.header("X-API-Key", "demo").body(message).send());
    }
    let responses = sends.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(responses.iter().filter(|response| response.status().is_success()).count())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    println!("{} of 120 messages were accepted", send_all("http://127.0.0.1:8080").await?);
    Ok(())
}

#[tokio::test]
async fn a_server_that_enforces_the_same_policy_accepts_them_all() {
    let enforce = paceline::tower::PolicyLayer::new(paceline::parse_policy(r#"preset = "ycloud""#).unwrap());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback("{}").layer(enforce)).into_future());
    assert_eq!(send_all(&url).await.unwrap(), 120);
}

//! This example paces 40 async calls to a service that allows 20 a second. The pacer is configured with 40 a second, so
//! it has to learn the real limit from throttles.
//!
//! ```sh
//! cargo run -p paceline --example pacer
//! ```

use std::error::Error;

use paceline::{Limiter, Pacer, Tried};
use tokio::task::JoinSet;

/// Makes all 40 calls at once, and counts the calls that the service admitted.
async fn deliver_all() -> Result<usize, Box<dyn Error>> {
    let service = Limiter::builder().limit("20/s".parse::<paceline::Limit>()?.with_burst(5)).build()?;
    let pacer = Pacer::builder().limit("40/s".parse()?).build()?;

    let mut calls = JoinSet::new();
    for _ in 0..40 {
        let pacer = pacer.clone();
        let service = service.clone();
        calls.spawn(async move {
            let attempt = || async {
                let verdict = service.check("us");
                if verdict.is_admitted() {
                    Tried::Done(true)
                } else {
                    Tried::Throttled(false, Some(verdict.retry_after()))
                }
            };
            pacer.run("the service", attempt).await
        });
    }
    Ok(calls.join_all().await.into_iter().filter(|call| matches!(call, Ok(true))).count())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    println!("{} of 40 calls were delivered", deliver_all().await?);
    Ok(())
}

#[tokio::test]
async fn every_call_is_delivered() {
    assert_eq!(deliver_all().await.unwrap(), 40);
}

//! Calls `echo-server`, with the request in its first packet.

use anyhow::Context;
use firstflight::{Client, Record, Target};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let record = Record::inspect_file("echo.record").context("start echo-server first")?;
    let target = Target::new(record.id(), record.addresses()[0]);
    let client = Client::builder().record(record).build()?;
    let response = client.request(&target, "hello").send().await?;
    println!("{:?} (early data: {})", response.body, response.early);
    client.close().await;
    Ok(())
}

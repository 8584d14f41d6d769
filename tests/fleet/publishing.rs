//! A server keeps its record in DNS by itself, and takes it out before it stops serving.

use std::time::Duration;

use firstflight::{
    EarlyStatus, KeyPolicy, Record, Server,
    dns::{PublishFuture, Publisher, Status, mock::Fault},
    session::delivery::NodeId,
};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::{
    service::{NAME, PATIENCE, Service, published},
    world::World,
};

#[tokio::test]
async fn each_new_key_is_published() {
    let service = Service::new().await;
    let builder = service
        .world
        .server()
        .keys(KeyPolicy::fixed(4, 0.001).unwrap());
    let node = service.world.start(service.publishing(builder)).await;
    let (mut records, first) = (node.server.records(), node.server.record().await);
    published(&node.server).await;
    for _ in 0..4 {
        service.reached(&service.client()).await;
    }
    let replaced = records.wait_for(|record| record.as_ref() != Some(&first));
    drop(timeout(PATIENCE, replaced).await.unwrap());
    published(&node.server).await;

    let found = service
        .dns
        .resolver()
        .lookup(&service.target)
        .await
        .unwrap();
    assert_eq!(found.records(), [node.server.record().await]);
}

#[tokio::test]
async fn while_dns_is_down_it_serves_and_retries() {
    let service = Service::new().await;
    service.dns.set_fault(Fault::Down);
    let world = &service.world;
    let node = world.start(service.publishing(world.server())).await;
    let mut status = node.server.publication();
    let failed = status.wait_for(|status| matches!(status, Status::Retrying(_)));
    drop(timeout(PATIENCE, failed).await.unwrap());
    let client = world.client().build().unwrap();
    assert_eq!(client.call(&world.target(), "hi").await.unwrap(), "hi");

    service.dns.set_fault(Fault::None);
    published(&node.server).await;
    assert_eq!(service.records_in_dns().await, 1);
}

#[tokio::test]
async fn a_wildcard_listener_publishes_its_port() {
    let service = Service::new().await;
    service.dns.add_address(NAME, "192.0.2.1".parse().unwrap());
    let builder = service.publishing(service.world.server());
    let node = service.world.start_at("0.0.0.0:5000", builder).await;
    published(&node.server).await;
    let found = service
        .dns
        .resolver()
        .lookup(&service.target)
        .await
        .unwrap();
    let first = found.candidates().remove(0);
    assert_eq!(first.address, "192.0.2.1:5000".parse().unwrap());
    assert!(first.record.is_some());
}

#[tokio::test]
async fn shutting_down_or_dropping_withdraws_only_that_node() {
    let service = Service::new().await;
    let (first, _second) = (service.node(1).await, service.node(2).await);
    let third: Server = service
        .world
        .listen(service.publishing(service.world.server()))
        .await;
    published(&third).await;
    assert_eq!(service.records_in_dns().await, 3);

    first.server.shutdown().await;
    assert_eq!(service.records_in_dns().await, 2);
    drop(third);
    let gone = async {
        while service.records_in_dns().await != 1 {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(PATIENCE, gone).await.unwrap();
    let client = service.client();
    let response = client.request(&service.target, "hello").send().await;
    assert_eq!(response.unwrap().early, EarlyStatus::Accepted);
}

/// It says when a withdrawal starts, and never finishes it.
#[derive(Debug)]
struct Stuck(Option<oneshot::Sender<()>>);

impl Publisher for Stuck {
    fn publish<'a>(&'a mut self, _: &'a Record) -> PublishFuture<'a> {
        Box::pin(async { Ok(()) })
    }

    fn withdraw(&mut self, _: NodeId) -> PublishFuture<'_> {
        self.0.take().unwrap().send(()).unwrap();
        Box::pin(std::future::pending())
    }

    fn clear_expired(&mut self) -> PublishFuture<'_, usize> {
        Box::pin(async { Ok(0) })
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_serves_during_the_withdrawal_and_does_not_wait_for_ever() {
    let (world, (started, withdrawing)) = (World::new(), oneshot::channel());
    let node = world
        .start(world.server().publish(Stuck(Some(started))))
        .await;
    published(&node.server).await;
    let client = world.client().build().unwrap();
    let call = async {
        withdrawing.await.unwrap();
        world.call(&client, "hello").await
    };
    let both = async { tokio::join!(node.server.shutdown(), call) };
    timeout(Duration::from_secs(7), both)
        .await
        .unwrap()
        .1
        .unwrap();
}

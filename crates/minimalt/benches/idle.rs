//! A server's memory for each idle tunnel, with 10,000 and 100,000 open.
//!
//! It counts everything that the server has allocated, tables and replay sets included, as malloc
//! rounds it. Each tunnel has made one call and its first rekey.

mod support;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use minimalt::proto::CloseReason;
use support::{Duplex, SERVICE};

const BATCH: usize = 1000;

struct Counting;

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn footprint(layout: Layout) -> usize {
    (layout.size() + 8).next_multiple_of(16).max(32)
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(footprint(layout), Ordering::Relaxed);
        // SAFETY: the caller upholds this method's contract, which is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATED.fetch_sub(footprint(layout), Ordering::Relaxed);
        // SAFETY: `pointer` came from `alloc` above, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The server's bytes and CPU seconds, in all.
fn open(tunnels: usize) -> (f64, f64) {
    let mut duplex = Duplex::new();
    let (destination, mut ids) = (duplex.destination.clone(), Vec::new());
    for _ in 0..tunnels / BATCH {
        let mut connections = Vec::new();
        duplex.round_trip(
            |client, now| {
                for _ in 0..BATCH {
                    let tunnel = client.connect(now, &destination);
                    let connection = client.open(now, tunnel, SERVICE, None).unwrap();
                    assert!(client.write(now, connection, &[1; 28], true).is_ready());
                    connections.push(connection);
                }
            },
            |server, now| {
                while let Some(connection) = server.accept(SERVICE) {
                    assert!(server.write(now, connection, &[2; 58], true).is_ready());
                    server.close(connection, CloseReason::Done);
                }
            },
        );
        ids.extend(connections.iter().map(|connection| connection.tunnel()));
        duplex.round_trip(
            |client, _| {
                connections
                    .iter()
                    .for_each(|id| client.close(*id, CloseReason::Done))
            },
            |_, _| {},
        );
    }
    duplex.settle(Duration::from_secs(5));
    assert_eq!(duplex.server.endpoint.tunnel_count(), tunnels);
    assert!(
        ids.iter()
            .all(|id| duplex.client.endpoint.stats(*id).unwrap().rekeys == 1)
    );

    let before = ALLOCATED.load(Ordering::Relaxed);
    drop(duplex.server.endpoint);
    (
        (before - ALLOCATED.load(Ordering::Relaxed)) as f64,
        duplex.server.cpu.as_secs_f64(),
    )
}

fn main() {
    println!("Idle tunnels at the server (the paper has 5,000 bytes each)");
    let [few, many] = [10_000, 100_000].map(|tunnels| {
        let (bytes, seconds) = open(tunnels);
        let each = |total: f64| total / tunnels as f64;
        println!(
            "{tunnels:>7} tunnels  {:>6.0} bytes each  {:>5.1} µs each",
            each(bytes),
            each(seconds) * 1e6
        );
        (bytes, seconds)
    });
    println!(
        "ten times the tunnels: {:.1}× the memory, {:.1}× the time",
        many.0 / few.0,
        many.1 / few.1
    );
}

//! No early or traffic secret is left in memory that the handshake has freed.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bloom_quic::{ClientConfig, KeyPolicy, ServerConfig};
use firstflight_record::Identity;
use firstflight_session::adapter::ClientAdapter;
use firstflight_testkit::{Link, Pair, Setup};
use quinn::rustls::KeyLog;

/// The secrets that the client has logged so far.
static WATCHED: Mutex<([[u8; 32]; 16], usize)> = Mutex::new(([[0; 32]; 16], 0));
static LEAKS: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug)]
struct Watch;

impl KeyLog for Watch {
    fn log(&self, _: &str, _: &[u8], secret: &[u8]) {
        let (secrets, count) = &mut *WATCHED.lock().unwrap();
        secrets[*count].copy_from_slice(secret);
        *count += 1;
    }
}

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Watch {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is still allocated, with this size. Volatile reads take its padding as it is.
        let byte = |index| unsafe { block.add(index).read_volatile() };
        if let Ok(watched) = WATCHED.try_lock() {
            for secret in &watched.0[..watched.1] {
                let is_at =
                    |start: usize| (0..32).all(|index| byte(start + index) == secret[index]);
                LEAKS.fetch_add(
                    (0..layout.size().saturating_sub(31))
                        .filter(|&start| is_at(start))
                        .count(),
                    Ordering::SeqCst,
                );
            }
        }
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watch = Watch;

#[test]
fn freed_memory_holds_no_secret_of_a_connection() {
    let (identity, env) = (Identity::from_seed(&[1; 32]), firstflight_testkit::env(1));
    let server = ServerConfig::new(&identity)
        .with_env(env.clone())
        .with_keys(KeyPolicy::fixed(10, 0.01).unwrap());
    server.maintain_now();
    let client = ClientConfig::new([identity.id()])
        .with_env(env)
        .with_record(server.records().borrow().clone().unwrap());
    let client = Arc::new(client);
    let mut setup = Setup::shared(client.clone(), Arc::new(server));
    setup.client = ClientAdapter::new(client)
        .with_key_log(Arc::new(Watch))
        .into();

    let mut pair = Pair::new(1, Link::new(Duration::from_millis(10)), setup);
    // A first contact, and then a ticket.
    for _ in 0..2 {
        assert_eq!(
            pair.request(b"request", b"reply").unwrap(),
            Duration::from_millis(20)
        );
        pair.run_for(Duration::from_secs(1)).unwrap();
    }
    drop(pair);
    let (secrets, count) = *WATCHED.lock().unwrap();
    assert_eq!((count, LEAKS.load(Ordering::SeqCst)), (10, 0));

    drop(std::hint::black_box(secrets[0].to_vec()));
    assert_eq!(
        LEAKS.load(Ordering::SeqCst),
        1,
        "the allocator would not have noticed"
    );
}

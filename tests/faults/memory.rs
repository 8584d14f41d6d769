//! An allocator that counts the bytes in use. A test runs on one thread, so it counts for each.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

thread_local! {
    static IN_USE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        IN_USE.set(IN_USE.get() + layout.size() as isize);
        PEAK.set(PEAK.get().max(IN_USE.get()));
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.set(IN_USE.get() - layout.size() as isize);
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Measures from its making on: the client, the server and the network together.
pub(crate) struct Meter(isize);

impl Meter {
    pub(crate) fn start() -> Self {
        PEAK.set(IN_USE.get());
        Self(IN_USE.get())
    }

    #[track_caller]
    pub(crate) fn assert_peak_under(&self, cap: isize) {
        let peak = PEAK.get() - self.0;
        assert!(peak < cap, "{peak} bytes at the peak, and the cap is {cap}");
    }

    #[track_caller]
    pub(crate) fn assert_now_under(&self, cap: isize) {
        let kept = IN_USE.get() - self.0;
        assert!(kept < cap, "{kept} bytes are kept, and the cap is {cap}");
    }
}

//! Memory for secrets: kept out of swap and core dumps where the system allows, zeroed on drop and
//! then returned to the system.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};

/// Zeroes `bytes` at the speed of `memset`, in a way that the compiler cannot remove.
pub(crate) fn wipe(bytes: &mut [u8]) {
    bytes.fill(0);
    zeroize::optimization_barrier(bytes);
}

/// A run of bytes that starts as zeros.
pub(crate) struct Region(system::Pages);

impl Region {
    /// Like any allocation, this aborts if the system has no memory.
    pub(crate) fn new(len: usize) -> Self {
        Self(system::allocate(len))
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.as_mut()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        wipe(self);
    }
}

#[cfg(unix)]
mod system {
    use std::alloc::{Layout, handle_alloc_error};
    use std::{ptr, slice};

    pub(super) struct Pages {
        start: *mut libc::c_void,
        len: usize,
    }

    // SAFETY: `Pages` owns its mapping as a `Box<[u8]>` owns its bytes.
    unsafe impl Send for Pages {}
    // SAFETY: as above.
    unsafe impl Sync for Pages {}

    pub(super) fn allocate(len: usize) -> Pages {
        let layout = Layout::array::<u8>(len).expect("the key is larger than the address space");
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            handle_alloc_error(layout);
        }
        // SAFETY: the range is the mapping just made. A call that fails changes nothing, and the
        // memory is usable without it.
        unsafe {
            #[cfg(any(target_os = "linux", target_os = "android"))]
            {
                libc::madvise(start, len, libc::MADV_DONTDUMP);
                // A forked child would otherwise keep slots that its parent punctures.
                libc::madvise(start, len, libc::MADV_WIPEONFORK);
            }
            libc::mlock(start, len);
        }
        Pages { start, len }
    }

    impl AsRef<[u8]> for Pages {
        fn as_ref(&self) -> &[u8] {
            // SAFETY: the mapping is initialised, and lives as long as `self`.
            unsafe { slice::from_raw_parts(self.start.cast(), self.len) }
        }
    }

    impl AsMut<[u8]> for Pages {
        fn as_mut(&mut self) -> &mut [u8] {
            // SAFETY: as above, and `self` is borrowed exclusively.
            unsafe { slice::from_raw_parts_mut(self.start.cast(), self.len) }
        }
    }

    impl Drop for Pages {
        fn drop(&mut self) {
            // SAFETY: this is the whole mapping, and nothing borrows it. Unmapping also unlocks.
            unsafe { libc::munmap(self.start, self.len) };
        }
    }
}

#[cfg(not(unix))]
mod system {
    pub(super) type Pages = Box<[u8]>;

    pub(super) fn allocate(len: usize) -> Pages {
        vec![0; len].into()
    }
}

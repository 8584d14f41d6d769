//! Counters that are 64 bits wide in memory and 32 bits wide on the wire.

/// The number nearest to `expected` whose low 32 bits are `wire`.
///
/// Every counter starts at 2³¹ or above, so the result never falls below zero.
pub(super) fn expand(wire: u32, expected: u64) -> u64 {
    let distance = wire.wrapping_sub(expected as u32) as i32;
    expected.saturating_add_signed(distance.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn recovers_any_number_within_half_the_range(
            expected in (1u64 << 31)..(1 << 40),
            distance in any::<i32>(),
        ) {
            let number = expected.wrapping_add_signed(distance.into());
            prop_assert_eq!(super::expand(number as u32, expected), number);
        }
    }
}

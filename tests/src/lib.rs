//! What the behaviour tests stand on: a bed for each device, gates, and the simulated device.

mod bed;
mod gate;
pub mod sim;
pub mod values;

pub use bed::{Bed, Kind, skip};
pub use gate::Gate;

/// Defines a module with a test for each device, from a function that takes a [`Bed`].
#[macro_export]
macro_rules! on_every_device {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn simulated() {
                $crate::Bed::run($crate::Kind::Simulated, super::$scenario);
            }

            #[test]
            fn cpu() {
                $crate::Bed::run($crate::Kind::Cpu, super::$scenario);
            }

            #[test]
            fn cuda() {
                $crate::Bed::run($crate::Kind::Cuda, super::$scenario);
            }
        }
    )*};
}

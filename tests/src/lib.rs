//! What the behaviour tests stand on: a fixture for each device, gates, and the simulated device.

mod alone;
mod fixture;
mod gate;
mod logbook;
#[cfg(doctest)]
mod manual;
pub mod onnx;
pub mod sim;
pub mod values;

pub use alone::{REACHED_THE_END, alone};
pub use fixture::{Fixture, Kind, skip, wait_until};
pub use gate::Gate;
pub use logbook::Logbook;

/// Defines a module with a test for each device, from a function that takes a [`Fixture`].
#[macro_export]
macro_rules! on_every_device {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn simulated() {
                $crate::Fixture::run($crate::Kind::Simulated, super::$scenario);
            }

            #[test]
            fn cpu() {
                $crate::Fixture::run($crate::Kind::Cpu, super::$scenario);
            }

            #[test]
            fn cuda() {
                $crate::Fixture::run($crate::Kind::Cuda, super::$scenario);
            }
        }
    )*};
}

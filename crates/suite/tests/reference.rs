//! The definitions themselves keep the contract.

volano_suite::backend_tests! { device: volano_program::reference::Reference, tolerance: 0.0 }

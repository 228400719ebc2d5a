//! Prints tables of ratios against other lock crates: `cargo bench -p lock-benches [-- SECTION...]`.

mod axum;
mod by_hand;
mod file;
mod harness;
mod local;
mod sql;
mod wide;

const SECTIONS: &[(&str, fn())] = &[
    ("local", local::run),
    ("file", file::run),
    ("sql", sql::run),
    ("axum", axum::run),
    ("wide", wide::run),
];

fn main() {
    // `cargo test --all-targets` runs this too, unoptimised, but only `cargo bench` passes the flag.
    if !std::env::args().any(|arg| arg == "--bench") {
        return;
    }
    let args = std::env::args().skip(1);
    let wanted: Vec<_> = args.filter(|arg| !arg.starts_with('-')).collect();
    let names: Vec<_> = SECTIONS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = wanted.iter().find(|arg| !names.contains(&arg.as_str())) {
        eprintln!("there is no section {unknown:?}; choose from {names:?}");
        std::process::exit(2);
    }
    harness::subscribe();
    for (name, run) in SECTIONS {
        if wanted.is_empty() || wanted.iter().any(|arg| arg == name) {
            run();
        }
    }
}

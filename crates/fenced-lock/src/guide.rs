//! The manual. Start with the [guarantees].

// Of two definitions of a link, the first counts. So `links.md` overrides those of each page.
macro_rules! pages {
    ($($module:ident: $file:literal,)+) => {$(
        #[doc = concat!(include_str!("links.md"), "\n", include_str!(concat!("../docs/", $file)))]
        pub mod $module {}
    )+};
}

pages! {
    architecture: "architecture.md",
    axum: "axum.md",
    cli: "cli.md",
    custom_backend: "custom-backend.md",
    file: "file.md",
    formats: "formats.md",
    guarantees: "guarantees.md",
    local: "local.md",
    operations: "operations.md",
    patterns: "patterns.md",
    performance: "performance.md",
    sql: "sql.md",
    transactions: "transactions.md",
}

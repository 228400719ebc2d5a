//! Runnable programs, and the examples of the docs as doctests.

#[cfg(all(doctest, feature = "web"))]
#[doc = include_str!("../../docs/axum.md")]
mod axum {}

#[cfg(all(doctest, feature = "sql"))]
#[doc = include_str!("../../docs/sql.md")]
mod sql {}

#[cfg(all(doctest, feature = "sql"))]
#[doc = include_str!("../../docs/transactions.md")]
mod transactions {}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/guarantees.md")]
mod guarantees {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/local.md")]
mod local {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/patterns.md")]
mod patterns {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/file.md")]
mod file {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/operations.md")]
mod operations {}

/// A link between pages works in rustdoc only if it is a reference that `links.md` defines.
#[test]
fn every_link_of_the_manual_leads_somewhere_in_both_places() {
    let docs = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs");
    let read = |page: &str| std::fs::read_to_string(docs.join(page)).unwrap();
    let in_rustdoc = include_str!("../../crates/fenced-lock/src/links.md");
    for page in docs.read_dir().unwrap() {
        let page = read(page.unwrap().file_name().to_str().unwrap());
        for line in page.lines().filter(|line| line.contains(".md")) {
            let (label, target) = line.split_once("]: ").expect(line);
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let slug = |heading: &str| heading.to_lowercase().replace(',', "").replace(' ', "-");
            let is_anchor = |line: &str| slug(line.trim_start_matches(['#', ' '])) == anchor;
            assert!(read(file).lines().any(is_anchor), "{line}");
            let path = target.replace(file, &file.replace(".md", "").replace('-', "_"));
            let definition = format!("{label}]: crate::guide::{path}");
            assert!(
                in_rustdoc.lines().any(|line| line == definition),
                "{definition}"
            );
        }
    }
}

//! The links in the docs, and the pages that the source names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

/// Every file of the repository, but for hidden folders and what a build makes.
fn files() -> impl Iterator<Item = PathBuf> {
    let is_ours = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.depth() == 0 || !(name.starts_with('.') || ["target", "build", "__pycache__"].contains(&&*name))
    };
    walkdir::WalkDir::new(".").into_iter().filter_entry(is_ours).map(|entry| entry.unwrap().into_path())
}

fn pages() -> impl Iterator<Item = PathBuf> {
    files().filter(|file| file.extension().is_some_and(|extension| extension == "md"))
}

/// Where the links and images of a page lead, if that is inside the repository.
fn local_links(page: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(page).unwrap();
    let links = Parser::new_ext(&text, Options::ENABLE_TABLES).filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => Some(dest_url.into_string()),
        _ => None,
    });
    links.filter(|link| !link.contains("://")).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(page).unwrap();
    let mut anchors = Vec::new();
    let mut heading = String::new();
    for event in Parser::new(&text) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(words) | Event::Code(words) => heading.push_str(&words),
            Event::End(TagEnd::Heading(_)) => {
                heading.retain(|c| c.is_alphanumeric() || " -_".contains(c));
                anchors.push(heading.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

fn broken_links(page: &Path) -> Vec<String> {
    let leads_somewhere = |link: &str| {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target = if file.is_empty() { page.to_owned() } else { page.parent().unwrap().join(file) };
        target.exists() && (anchor.is_empty() || anchors(&target).iter().any(|known| known == anchor))
    };
    local_links(page).into_iter().filter(|link| !leads_somewhere(link)).collect()
}

#[test]
fn every_link_leads_to_a_file_and_to_a_heading_in_it() {
    let describe =
        |page: PathBuf| broken_links(&page).into_iter().map(move |link| format!("{}: {link}", page.display()));
    let broken: Vec<String> = pages().flat_map(describe).collect();
    assert!(broken.is_empty(), "these links are broken:\n{}", broken.join("\n"));
}

#[test]
fn a_broken_link_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("a.md");
    let text = "# The `[limits]` table\n\n[ok](a.md#the-limits-table) [heading](#limits) ![file](b.png) `[code](c.md)`";
    std::fs::write(&page, text).unwrap();
    assert_eq!(broken_links(&page), ["#limits", "b.png"]);
}

#[test]
fn the_index_lists_every_page() {
    let listed: BTreeSet<PathBuf> =
        local_links(Path::new("docs/README.md")).iter().map(|link| Path::new("./docs").join(link)).collect();
    let in_docs = pages().filter(|page| page.starts_with("./docs") && !page.ends_with("docs/README.md"));
    let missing: Vec<PathBuf> = in_docs.filter(|page| !listed.contains(page)).collect();
    assert!(missing.is_empty(), "docs/README.md lacks {missing:?}");
}

/// Comments and error messages name pages too. Tests make up their own documents, so theirs are not looked at.
#[test]
fn every_page_that_the_source_names_exists() {
    let is_test = |file: &Path| file.iter().any(|part| part == "tests" || part == "tests.rs");
    let mut named = 0;
    for file in files().filter(|file| !is_test(file)) {
        let text = std::fs::read_to_string(&file).unwrap_or_default();
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"/._-".contains(c));
        let words = words.map(|word| word.trim_end_matches('.'));
        for page in words.filter(|word| word.starts_with("docs/") && word.ends_with(".md")) {
            assert!(Path::new(page).exists(), "{} names {page}, which is not there", file.display());
            named += 1;
        }
    }
    assert!(named > 10);
}

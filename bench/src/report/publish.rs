//! Writes saved reports into a page of the manual.
//!
//! What stands between `<!-- bench:NAME -->` and `<!-- /bench:NAME -->` is replaced. A table's name
//! is its title in lower case with hyphens, and `NAME-chart` is its chart, which goes in `charts/`
//! beside the page.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::scoreboard::Scoreboard;
use super::{Report, Table};

const OPENING: &str = "<!-- bench:";
const CHARTS: &str = "charts";

/// What a region can hold.
struct Part {
    name: String,
    text: String,
    /// The file that the text refers to, and its contents.
    chart: Option<(String, String)>,
}

/// Of tables with one title, that of the last of `runs` is taken. A region that no run has figures
/// for stays as it is.
pub fn publish(runs: &[PathBuf], page: &Path) -> Result<()> {
    let (mut machines, mut tables) = (BTreeSet::new(), Vec::<Table>::new());
    for path in runs {
        let read = || Report::from_json(&fs::read_to_string(path)?);
        let report = read().with_context(|| format!("cannot read a run from {path:?}"))?;
        machines.insert(report.machine + ".\n");
        for table in report.tables {
            if !table.is_complete {
                eprintln!("Skipped, as its run was cut short: {}", table.title);
            } else if let Some(old) = tables.iter_mut().find(|old| old.title == table.title) {
                *old = table;
            } else {
                tables.push(table);
            }
        }
    }
    let parts = parts(machines.into_iter().collect(), &tables);

    let old = fs::read_to_string(page).with_context(|| format!("cannot read {page:?}"))?;
    let (new, regions) = rewrite(&old, &parts).with_context(|| format!("cannot fill {page:?}"))?;
    let (placed, unplaced): (Vec<_>, Vec<_>) =
        (parts.iter()).partition(|part| regions.contains(&part.name.as_str()));
    for (file, svg) in placed.iter().filter_map(|part| part.chart.as_ref()) {
        fs::create_dir_all(page.with_file_name(CHARTS))?;
        fs::write(page.with_file_name(file), svg)?;
    }
    fs::write(page, new).with_context(|| format!("cannot write {page:?}"))?;

    let is_filled = |region: &&str| placed.iter().any(|part| part.name == *region);
    let (filled, kept): (Vec<_>, Vec<_>) = regions.into_iter().partition(is_filled);
    let unplaced = unplaced.iter().filter(|part| part.chart.is_none());
    for (what, names) in [
        ("Written", filled),
        ("Left as they were, for want of figures", kept),
        ("Not on the page", unplaced.map(|it| &*it.name).collect()),
    ] {
        if !names.is_empty() {
            eprintln!("{what}: {}", names.join(", "));
        }
    }
    Ok(())
}

fn parts(machines: String, tables: &[Table]) -> Vec<Part> {
    let plain = |name, text| Part {
        name,
        text,
        chart: None,
    };
    let mut parts = vec![plain("machine".to_owned(), machines)];
    let mut add = |title: &str, text, svg| {
        let name = slug(title);
        let file = format!("{CHARTS}/{name}.svg");
        parts.push(Part {
            name: format!("{name}-chart"),
            text: format!("![{title}, as a chart]({file})\n"),
            chart: Some((file, svg)),
        });
        parts.push(plain(name, text));
    };
    if let Some(board) = Scoreboard::of(tables) {
        add(Scoreboard::TITLE, board.to_string(), board.chart());
    }
    for table in tables {
        add(&table.title, table.to_string(), table.chart());
    }
    parts
}

fn slug(title: &str) -> String {
    let words = title.split(|letter: char| !letter.is_alphanumeric());
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    words.join("-").to_lowercase()
}

/// Returns the new page, and the names of all its regions.
fn rewrite<'a>(mut rest: &'a str, parts: &[Part]) -> Result<(String, Vec<&'a str>)> {
    let (mut page, mut regions) = (String::new(), Vec::new());
    while let Some((before, marked)) = rest.split_once(OPENING) {
        let (name, marked) = marked.split_once(" -->").context("a marker has no end")?;
        let closing = format!("<!-- /bench:{name} -->");
        let region = marked.split_once(&closing);
        let (old, after) = (region.filter(|(old, _)| !old.contains(OPENING)))
            .with_context(|| format!("the region `{name}` lacks its `{closing}`"))?;
        let body = match parts.iter().find(|part| part.name == name) {
            Some(part) => &format!("\n{}\n", part.text),
            None => old,
        };
        page += &format!("{before}{OPENING}{name} -->{body}{closing}");
        regions.push(name);
        rest = after;
    }
    ensure!(
        !regions.is_empty(),
        "it has no region, such as `{OPENING}targets -->` and `<!-- /bench:targets -->`"
    );
    Ok((page + rest, regions))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::race;

    fn region(name: &str) -> String {
        format!("<!-- bench:{name} -->\nold {name}\n<!-- /bench:{name} -->\n")
    }

    /// Returns the outcome, the page and its directory.
    fn published(text: &str, reports: &[Report]) -> (Result<()>, String, tempfile::TempDir) {
        let dir = tempfile::tempdir().unwrap();
        let save = |(index, report): (usize, &Report)| {
            let path = dir.path().join(format!("{index}.json"));
            fs::write(&path, report.to_json().unwrap()).unwrap();
            path
        };
        let runs: Vec<_> = reports.iter().enumerate().map(save).collect();
        let page = dir.path().join("page.md");
        fs::write(&page, text).unwrap();
        let outcome = publish(&runs, &page);
        (outcome, fs::read_to_string(page).unwrap(), dir)
    }

    #[test]
    fn the_last_complete_table_fills_its_regions_and_the_rest_of_the_page_stays() {
        let [table, chart, other] = ["a-race", "targets-chart", "loss"].map(region);
        let text = format!("Before.\n{table}Between.\n{chart}{other}After.\n");
        let mut reports = [1111.0, 2222.0, 3333.0].map(race);
        reports[2].tables[0].is_complete = false;
        let (outcome, page, dir) = published(&text, &reports);
        outcome.unwrap();

        let table = &reports[1].tables[0];
        let expected = format!(
            "Before.\n<!-- bench:a-race -->\n{table}\n<!-- /bench:a-race -->\nBetween.\n\
             <!-- bench:targets-chart -->\n![Targets, as a chart](charts/targets.svg)\n\n\
             <!-- /bench:targets-chart -->\n{other}After.\n"
        );
        assert_eq!(page, expected);
        let charts = fs::read_dir(dir.path().join(CHARTS)).unwrap();
        let charts: Vec<_> = charts.map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(charts, ["targets.svg"]);
        assert_eq!(published(&page, &reports).1, page);
    }

    #[test]
    fn a_region_left_open_is_refused_and_loses_no_text() {
        let text = format!("<!-- bench:a-race -->\nProse.\n{}", region("a-race"));
        let (outcome, page, _) = published(&text, &[race(1.0)]);
        assert!(format!("{:#}", outcome.unwrap_err()).contains("`a-race` lacks"));
        assert_eq!(page, text);
    }
}

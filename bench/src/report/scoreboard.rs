//! rds against each rival, figure by figure: the ratios of all tables in one place.

use super::{Table, Target};

pub struct Scoreboard<'a> {
    /// The tables that it draws on.
    pub sources: Vec<&'a Table>,
    pub rivals: Vec<&'a str>,
    pub figures: Vec<&'a str>,
    scores: Vec<((&'a str, &'a str), Score)>,
}

#[derive(Clone, Copy)]
pub struct Score {
    /// rds's median over the rival's, from one run.
    pub ratio: f64,
    pub target: Option<Target>,
    is_rate: bool,
}

impl Score {
    /// A ratio of this figure, turned so that more is better for rds.
    pub fn as_lead(self, ratio: f64) -> f64 {
        if self.is_rate { ratio } else { ratio.recip() }
    }

    /// By enough to show in three digits.
    pub fn is_loss(self) -> bool {
        self.as_lead(self.ratio) < 0.9995
    }
}

impl<'a> Scoreboard<'a> {
    pub const TITLE: &'static str = "Targets";

    /// `None` if rds met no rival.
    pub fn of(tables: &'a [Table]) -> Option<Self> {
        let (mut sources, mut rivals, mut scores) = (Vec::new(), Vec::new(), Vec::new());
        let mut figures = Vec::new();
        for table in tables {
            let before = scores.len();
            for row in &table.rows {
                for rival in &row.figure.rivals {
                    let Some(ratio) = row.ratio(Some(rival.peer)) else {
                        continue;
                    };
                    let (target, is_rate) = (rival.target, row.figure.unit.is_rate());
                    let (rival, figure) = (rival.label.as_str(), row.figure.label.as_str());
                    add_once(&mut rivals, rival);
                    add_once(&mut figures, (figure, is_rate));
                    let score = Score {
                        ratio,
                        target,
                        is_rate,
                    };
                    scores.push(((rival, figure), score));
                }
            }
            sources.extend((scores.len() > before).then_some(table));
        }
        figures.sort_by_key(|&(_, is_rate)| !is_rate);
        (!scores.is_empty()).then(|| Self {
            sources,
            rivals,
            figures: figures.into_iter().map(|(label, _)| label).collect(),
            scores,
        })
    }

    pub fn score(&self, rival: &str, figure: &str) -> Option<Score> {
        let found = self.scores.iter().find(|(key, _)| *key == (rival, figure));
        found.map(|&(_, score)| score)
    }
}

fn add_once<T: PartialEq>(items: &mut Vec<T>, item: T) {
    if !items.contains(&item) {
        items.push(item);
    }
}

//! Small SVG charts. They have no background, and colours that suit a light page and a dark one.

use super::markdown::three_digits;
use super::scoreboard::{Score, Scoreboard};
use super::{Row, Table, Target};
use crate::contender::Contender;

const INK: &str = "#737c87";
const GREY: &str = "#8c959f";
const BLUE: &str = "#2f81f7";
const ORANGE: &str = "#e16f24";

const WIDTH: f64 = 900.0;
const LINE: f64 = 18.0;
const BAR: f64 = 11.0;

const PANELS_ACROSS: usize = 3;
const NAME_WIDTH: f64 = 92.0;
const VALUE_WIDTH: f64 = 52.0;

const RIVAL_WIDTH: f64 = 180.0;
const SCORE_HEIGHT: f64 = 36.0;
/// A scoreboard's bar stops growing at this lead or lag.
const WIDEST_LEAD: f64 = 16.0;

#[derive(Default)]
struct Svg(String);

impl Svg {
    /// `y` is the middle of the line, here and below.
    fn text(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        let (y, text) = (y + 4.0, text.replace('&', "&amp;").replace('<', "&lt;"));
        self.0 += &format!("<text x='{x:.0}' y='{y:.0}' text-anchor='{anchor}'>{text}</text>\n");
    }

    fn title(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        self.0 += "<g font-weight='bold'>";
        self.text(x, y, anchor, text);
        self.0 += "</g>";
    }

    fn bar(&mut self, [from, to]: [f64; 2], y: f64, height: f64, colour: &str) {
        let (x, y, width) = (from.min(to), y - height / 2.0, (to - from).abs().max(1.0));
        self.0 += &format!(
            "<rect x='{x:.1}' y='{y:.1}' width='{width:.1}' height='{height}' fill='{colour}'/>\n"
        );
    }

    fn finish(self, height: f64) -> String {
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
             viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='12' fill='{INK}'>\n\
             {}</svg>\n",
            self.0
        )
    }
}

impl Table {
    /// A panel for each row, with a bar from zero for each contender's median.
    pub(super) fn chart(&self) -> String {
        let (mut svg, contenders) = (Svg::default(), self.contenders());
        let panel_height = (contenders.len() + 2) as f64 * LINE;
        for (index, row) in self.rows.iter().enumerate() {
            let x = (index % PANELS_ACROSS) as f64 * WIDTH / PANELS_ACROSS as f64;
            let y = (index / PANELS_ACROSS) as f64 * panel_height + LINE / 2.0;
            panel(&mut svg, x, y, row, &contenders);
        }
        svg.finish(self.rows.len().div_ceil(PANELS_ACROSS) as f64 * panel_height)
    }
}

fn panel(svg: &mut Svg, x: f64, mut y: f64, row: &Row, contenders: &[Contender]) {
    let is_rate = row.figure.unit.is_rate();
    let better = if is_rate { "more" } else { "less" };
    svg.title(
        x,
        y,
        "start",
        &format!("{} ({better} is better)", row.figure),
    );
    let median = |&who| Some((who, row.summary(who)?.median));
    let mut medians: Vec<_> = contenders.iter().filter_map(median).collect();
    medians.sort_by(|a, b| a.1.total_cmp(&b.1));
    let greatest = medians.last().map_or(1.0, |&(_, median)| median);
    if is_rate {
        medians.reverse();
    }
    let (zero, span) = (
        x + NAME_WIDTH,
        WIDTH / PANELS_ACROSS as f64 - NAME_WIDTH - VALUE_WIDTH,
    );
    for (who, median) in medians {
        y += LINE;
        let end = zero + span * median / greatest;
        let is_ours = matches!(who, Contender::Rds | Contender::Keyed);
        svg.text(zero - 6.0, y, "end", who.name());
        svg.bar([zero, end], y, BAR, if is_ours { BLUE } else { GREY });
        svg.text(end + 4.0, y, "start", &three_digits(median));
    }
}

impl Scoreboard<'_> {
    /// A bar for each score, from a tie: rightwards for a lead, and as far leftwards for a lag.
    pub(super) fn chart(&self) -> String {
        let mut svg = Svg::default();
        let cell = (WIDTH - RIVAL_WIDTH) / self.figures.len() as f64;
        let tie = |column: usize| RIVAL_WIDTH + (column as f64 + 0.5) * cell;
        for (column, figure) in self.figures.iter().enumerate() {
            svg.title(tie(column), LINE / 2.0, "middle", figure);
        }
        let mut y = LINE / 2.0;
        for rival in &self.rivals {
            y += SCORE_HEIGHT;
            svg.text(RIVAL_WIDTH - 6.0, y, "end", rival);
            for (column, figure) in self.figures.iter().enumerate() {
                if let Some(score) = self.score(rival, figure) {
                    score_bar(&mut svg, tie(column), y, 0.47 * cell, score);
                }
            }
        }
        let key = "Blue: rds is faster. Orange: rds is slower. A tick is a target, and ✗ a miss. \
                   The scale is logarithmic, to 16×.";
        svg.text(WIDTH / 2.0, y + 1.5 * LINE, "middle", key);
        svg.finish(y + 2.0 * LINE)
    }
}

fn score_bar(svg: &mut Svg, tie: f64, y: f64, reach: f64, score: Score) {
    let x = |ratio| tie + reach * score.as_lead(ratio).log(WIDEST_LEAD).clamp(-1.0, 1.0);
    let lead = score.as_lead(score.ratio);
    let (factor, word, colour) = if score.is_loss() {
        (lead.recip(), "slower", ORANGE)
    } else {
        (lead, "faster", BLUE)
    };
    svg.bar([tie, x(score.ratio)], y, BAR, colour);
    let mut label = format!("{}× {word}", three_digits(factor));
    if let Some(target @ (Target::AtLeast(bound) | Target::AtMost(bound))) = score.target {
        svg.bar([x(bound) - 1.0, x(bound) + 1.0], y, BAR + 6.0, INK);
        if !target.admits(score.ratio) {
            label += " ✗";
        }
    }
    svg.text(tie, y - BAR - 4.0, "middle", &label);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::race;

    #[test]
    fn a_loss_is_as_plain_as_a_win() {
        let report = race(3000.0);
        let chart = Scoreboard::of(&report.tables).unwrap().chart();
        for label in [
            ">3.00× faster<",
            ">1.67× faster ✗<",
            ">1.33× slower<",
            ">2.00× slower<",
        ] {
            assert!(chart.contains(label), "{label}");
        }
        assert_eq!([BLUE, ORANGE].map(|it| chart.matches(it).count()), [2, 2]);
    }
}

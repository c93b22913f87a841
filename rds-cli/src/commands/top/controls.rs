//! What the user has chosen: the table, its order and its row.

use ratatui::crossterm::event::KeyCode;

use super::columns::{Column, Listed, SortKey};
use super::model::{Model, Row};
use crate::commands::info::view::{Session, Socket};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Focus {
    Peers,
    Sockets,
}

#[derive(Debug)]
pub struct Controls {
    pub focus: Focus,
    pub peers: Cursor,
    pub sockets: Cursor,
    /// The graphs are the selected row's, and not the host's.
    pub graphs_follow: bool,
}

impl Controls {
    pub fn new(key: SortKey, is_reversed: bool) -> Self {
        let peers = Cursor::new::<Session>(key, is_reversed);
        Self {
            focus: if peers.order.key == key {
                Focus::Peers
            } else {
                Focus::Sockets
            },
            peers,
            sockets: Cursor::new::<Socket>(key, is_reversed),
            graphs_follow: false,
        }
    }

    /// An empty table gives the focus to one that has rows.
    pub fn focus_in(&self, model: &Model) -> Focus {
        match (model.peers.is_empty(), model.sockets.is_empty()) {
            (true, false) => Focus::Sockets,
            (false, true) => Focus::Peers,
            _ => self.focus,
        }
    }

    pub fn press(&mut self, key: KeyCode, model: &Model) {
        self.graphs_follow ^= key == KeyCode::Enter;
        self.focus = self.focus_in(model);
        match (key, self.focus) {
            (KeyCode::Tab | KeyCode::BackTab, Focus::Peers) => self.focus = Focus::Sockets,
            (KeyCode::Tab | KeyCode::BackTab, Focus::Sockets) => self.focus = Focus::Peers,
            (_, Focus::Peers) => self.peers.press(key, &model.peers),
            (_, Focus::Sockets) => self.sockets.press(key, &model.sockets),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub key: SortKey,
    pub is_reversed: bool,
}

impl Order {
    /// Equal rows keep the daemon's order, which is by name.
    pub fn of<T: Listed>(self, rows: &[Row<T>]) -> Vec<&Row<T>> {
        let mut rows = Vec::from_iter(rows);
        let mut sorts = T::COLUMNS.iter().filter_map(|column| column.sort);
        if let Some((_, compare)) = sorts.find(|&(key, _)| key == self.key) {
            rows.sort_by(|a, b| compare(a, b));
        }
        if self.is_reversed {
            rows.reverse();
        }
        rows
    }

    pub fn is_by<T: Listed>(self, column: &Column<T>) -> bool {
        column.sort.is_some_and(|(key, _)| key == self.key)
    }
}

fn sort_keys<T: Listed>() -> Vec<SortKey> {
    let sorts = T::COLUMNS.iter().filter_map(|column| column.sort);
    sorts.map(|(key, _)| key).collect()
}

#[derive(Debug)]
pub struct Cursor {
    pub order: Order,
    /// The row that the user chose, which the cursor follows as the order changes.
    chosen: Option<String>,
    index: usize,
    /// The first row in view, and how many there is room for.
    first: usize,
    page: usize,
}

impl Cursor {
    fn new<T: Listed>(key: SortKey, is_reversed: bool) -> Self {
        let applies = sort_keys::<T>().contains(&key);
        Self {
            order: Order {
                key: if applies { key } else { SortKey::State },
                is_reversed: is_reversed && applies,
            },
            chosen: None,
            index: 0,
            first: 0,
            page: 1,
        }
    }

    /// Sorts `rows`, and gives the place of the selected one among them.
    pub fn locate<'a, T: Listed>(&mut self, rows: &'a [Row<T>]) -> (Vec<&'a Row<T>>, usize) {
        let rows = self.order.of(rows);
        let chosen = (rows.iter()).position(|row| Some(&row.id) == self.chosen.as_ref());
        self.index = chosen.unwrap_or(self.index.min(rows.len().saturating_sub(1)));
        (rows, self.index)
    }

    /// Scrolls no further than it takes to show the selected row, and gives the first row in view.
    pub fn scroll(&mut self, rows: usize, room: usize) -> usize {
        self.page = room.max(1);
        let least = (self.index + 1).saturating_sub(self.page);
        self.first = (self.first.min(rows.saturating_sub(self.page))).clamp(least, self.index);
        self.first
    }

    fn press<T: Listed>(&mut self, key: KeyCode, rows: &[Row<T>]) {
        use KeyCode::{Char, Down, End, Enter, Home, Left, PageDown, PageUp, Right, Up};
        let (rows, index) = self.locate(rows);
        let wanted = match key {
            Up | Char('k') => index.saturating_sub(1),
            Down | Char('j') => index + 1,
            PageUp => index.saturating_sub(self.page),
            PageDown | Char(' ') => index + self.page,
            End | Char('G') => rows.len(),
            Enter => index,
            Home | Char('g') => return self.start_over(self.order),
            Left | Char('<') => return self.sort_by_neighbour::<T>(-1),
            Right | Char('>' | 's') => return self.sort_by_neighbour::<T>(1),
            Char('r') => {
                return self.start_over(Order {
                    is_reversed: !self.order.is_reversed,
                    ..self.order
                });
            }
            _ => return,
        };
        self.index = wanted.min(rows.len().saturating_sub(1));
        self.chosen = rows.get(self.index).map(|row| row.id.clone());
    }

    fn sort_by_neighbour<T: Listed>(&mut self, step: isize) {
        let keys = sort_keys::<T>();
        let place = keys.iter().position(|&key| key == self.order.key);
        let next = (place.unwrap_or(0) + keys.len()).wrapping_add_signed(step);
        self.start_over(Order {
            key: keys[next % keys.len()],
            is_reversed: false,
        });
    }

    /// Selects whichever row is first, from now on.
    fn start_over(&mut self, order: Order) {
        (self.order, self.chosen, self.index) = (order, None, 0);
    }
}

//! Finds stop strings in text that arrives in pieces.

/// Holds back text for as long as it could be the start of a stop string.
pub(crate) struct Stops {
    searches: Vec<Search>,
    held: String,
}

impl Stops {
    /// None of `stops` may be empty.
    pub fn new(stops: &[String]) -> Self {
        Self { searches: stops.iter().map(|stop| Search::new(stop)).collect(), held: String::new() }
    }

    /// The text that is now free to show, and the stop string that follows it, if one does.
    /// The first to be completed wins, so the answer does not depend on how the text is cut up.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        let start = self.held.len();
        self.held.push_str(text);
        for (end, byte) in (start + 1..).zip(text.bytes()) {
            self.searches.iter_mut().for_each(|search| search.advance(byte));
            let complete =
                self.searches.iter().filter(|search| search.matched == search.stop.len());
            if let Some(stop) = complete.max_by_key(|s| s.matched).map(|s| s.stop.clone()) {
                self.held.truncate(end - stop.len());
                return (self.release(), Some(stop));
            }
        }
        let doubtful = self.searches.iter().map(|search| search.matched).max().unwrap_or(0);
        (self.held.drain(..self.held.len() - doubtful).collect(), None)
    }

    /// The stop string that is exactly `spelling`.
    pub fn find(&self, spelling: &[u8]) -> Option<String> {
        let mut stops = self.searches.iter().map(|search| &search.stop);
        stops.find(|stop| stop.as_bytes() == spelling).cloned()
    }

    /// What was held back, for when no more text can complete a stop string.
    pub fn release(&mut self) -> String {
        self.searches.iter_mut().for_each(|search| search.matched = 0);
        std::mem::take(&mut self.held)
    }
}

/// A Knuth-Morris-Pratt search, which knows at each byte how much of its string has matched.
struct Search {
    stop: String,
    /// How much still matches when a match of one more than the index fails.
    fallback: Vec<usize>,
    matched: usize,
}

impl Search {
    fn new(stop: &str) -> Self {
        let mut search = Self { stop: stop.to_owned(), fallback: vec![0], matched: 0 };
        for byte in stop.bytes().skip(1) {
            search.advance(byte);
            search.fallback.push(search.matched);
        }
        Self { matched: 0, ..search }
    }

    fn advance(&mut self, byte: u8) {
        let continues = |matched| self.stop.as_bytes().get(matched) == Some(&byte);
        while self.matched > 0 && !continues(self.matched) {
            self.matched = self.fallback[self.matched - 1];
        }
        self.matched += usize::from(continues(self.matched));
    }
}

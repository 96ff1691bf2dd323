//! Picks a few fields out of a JSON body or an event stream, piece by piece, as the body passes on to the caller.
//!
//! An answer may have a hundred megabytes of embeddings, or an image in one string, before its `usage`. JSON parsers hold
//! at least each whole string, so this scanner follows only the structure, and its memory does not grow with the body.
//! It does not validate: the answer is the upstream's business, and is passed on whatever it holds.

/// Names and values are cut off at this many bytes.
const MAX_TOKEN: usize = 4 << 10;

/// The data of the event that ends a stream, by the convention of OpenAI's API and the many that copy it.
const END_OF_STREAM: &[u8] = b"[DONE]";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Remembers the last value that a body has at each of some JSON pointers. `null` is no value.
#[derive(Debug)]
pub struct BodyScanner {
    json: JsonScanner,
    /// For an event stream, how far the current line has come.
    line: Option<Line>,
    follows_carriage_return: bool,
    /// The first bytes of the current line's data, which are enough to recognise [`END_OF_STREAM`].
    data_start: Vec<u8>,
    has_announced_end: bool,
}

/// The state of one line of an event stream.
#[derive(Clone, Copy, Debug)]
enum Line {
    /// The line so far is the first so many bytes of `data:`.
    Prefix(usize),
    Data,
    Other,
}

impl BodyScanner {
    /// Looks for `pointers` in a JSON body, in each line of JSON Lines, or in the data of each event.
    pub fn new<'p>(pointers: impl IntoIterator<Item = &'p str>, is_event_stream: bool) -> Self {
        let wanted = pointers.into_iter().map(|pointer| (pointer.to_owned(), None)).collect();
        let json = JsonScanner { wanted, position: Position::default() };
        Self {
            json,
            line: is_event_stream.then_some(Line::Prefix(0)),
            follows_carriage_return: false,
            data_start: Vec::new(),
            has_announced_end: false,
        }
    }

    /// Returns the last value at `pointer`: a string's text, the JSON of a number or a Boolean, or the empty string for
    /// an array or an object.
    pub fn value(&self, pointer: &str) -> Option<&str> {
        self.json.wanted.iter().find(|(wanted, _)| wanted == pointer)?.1.as_deref()
    }

    /// Returns whether an event stream has said that it is over. SDKs hang up at that event, before the body ends.
    pub fn has_announced_end(&self) -> bool {
        self.has_announced_end
    }

    /// Returns whether the bytes so far stop in the middle of a JSON document.
    pub fn is_inside_document(&self) -> bool {
        !self.json.position.containers.is_empty()
    }

    /// Reads the next piece of the body.
    pub fn feed(&mut self, bytes: &[u8]) {
        let Some(mut line) = self.line else { return self.json.feed(bytes) };
        for piece in bytes.split_inclusive(|&byte| byte == b'\n' || byte == b'\r') {
            let completes_line_ending = self.follows_carriage_return && piece == b"\n";
            self.follows_carriage_return = piece.ends_with(b"\r");
            if !completes_line_ending {
                line = self.feed_line(line, piece);
            }
        }
        self.line = Some(line);
    }

    /// Reads a piece of one line, which may include the line's end. Returns the state after it.
    fn feed_line(&mut self, mut line: Line, mut piece: &[u8]) -> Line {
        const DATA: &[u8] = b"data:";
        let ends_line = matches!(piece.last(), Some(b'\n' | b'\r'));
        if ends_line && piece.len() == 1 && matches!(line, Line::Prefix(0)) {
            // An empty line ends the event. Data that was not JSON must not disturb the next.
            self.json.position = Position::default();
        }
        while let (Line::Prefix(matched), Some((&byte, rest))) = (line, piece.split_first()) {
            piece = rest;
            line = match matched + 1 {
                1 if BYTE_ORDER_MARK.contains(&byte) => line,
                _ if byte != DATA[matched] => Line::Other,
                length if length == DATA.len() => Line::Data,
                length => Line::Prefix(length),
            };
        }
        if matches!(line, Line::Data) {
            self.json.feed(piece);
            let room = 2 * END_OF_STREAM.len() - self.data_start.len();
            self.data_start.extend_from_slice(&piece[..piece.len().min(room)]);
        }
        if !ends_line {
            return line;
        }
        self.has_announced_end |= self.data_start.trim_ascii() == END_OF_STREAM;
        self.data_start.clear();
        Line::Prefix(0)
    }
}

#[derive(Debug)]
struct JsonScanner {
    /// Each pointer, and its last value.
    wanted: Vec<(String, Option<String>)>,
    position: Position,
}

/// Where in a document the scanner is.
#[derive(Debug, Default)]
struct Position {
    /// The open containers that lead to a wanted pointer.
    containers: Vec<Container>,
    /// How many open containers lead to none. Inside them only brackets and strings matter.
    skipped: u64,
    /// The pointer of the value that comes next.
    pointer: String,
    expects_name: bool,
    lexer: Lexer,
    token: Vec<u8>,
}

#[derive(Debug)]
struct Container {
    /// The length of the container's own pointer.
    pointer_length: usize,
    /// In an array, the index of the current item.
    index: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default)]
enum Lexer {
    #[default]
    Structure,
    String,
    /// Just after a backslash in a string.
    Escape,
}

impl JsonScanner {
    fn feed(&mut self, mut bytes: &[u8]) {
        while let Some((&byte, rest)) = bytes.split_first() {
            match (self.position.lexer, byte) {
                (Lexer::Structure, _) => self.read_structure(byte),
                (Lexer::String, b'"') => self.end_string(),
                (Lexer::String, b'\\') => {
                    self.position.lexer = Lexer::Escape;
                    self.position.keep(&[byte]);
                }
                (Lexer::Escape, _) => {
                    self.position.lexer = Lexer::String;
                    self.position.keep(&[byte]);
                }
                (Lexer::String, _) => {
                    let (text, rest) = bytes.split_at(memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len()));
                    self.position.keep(text);
                    bytes = rest;
                    continue;
                }
            }
            bytes = rest;
        }
    }

    fn read_structure(&mut self, byte: u8) {
        if !matches!(byte, b'"' | b'{' | b'[' | b'}' | b']' | b',' | b':') && !byte.is_ascii_whitespace() {
            return self.position.keep(&[byte]);
        }
        // Whatever is not part of a number, `true`, `false` or `null` ends it.
        if !self.position.token.is_empty() {
            if self.position.token != b"null" {
                self.note_value(String::from_utf8_lossy(&self.position.token).into_owned());
            }
            self.position.token.clear();
        }
        match byte {
            b'"' => self.position.lexer = Lexer::String,
            b'{' | b'[' => self.open(byte == b'['),
            b'}' | b']' => self.position.close(),
            b',' => self.position.next_item(),
            _ => {}
        }
    }

    fn end_string(&mut self) {
        self.position.lexer = Lexer::Structure;
        if self.position.skipped > 0 {
            return;
        }
        let raw = String::from_utf8_lossy(&self.position.token).into_owned();
        self.position.token.clear();
        let unescaped = raw.contains('\\').then(|| serde_json::from_str(&format!("\"{raw}\"")).ok()).flatten();
        let text = unescaped.unwrap_or(raw);
        if std::mem::take(&mut self.position.expects_name) {
            self.position.step_to(&text.replace('~', "~0").replace('/', "~1"));
        } else {
            self.note_value(text);
        }
    }

    fn note_value(&mut self, text: String) {
        if let Some((_, value)) = self.wanted.iter_mut().find(|(pointer, _)| *pointer == self.position.pointer) {
            *value = Some(text);
        }
    }

    fn open(&mut self, is_array: bool) {
        if self.position.skipped == 0 {
            self.note_value(String::new());
        }
        let position = &mut self.position;
        let is_inside =
            |pointer: &str| pointer.strip_prefix(&position.pointer).is_some_and(|rest| rest.starts_with('/'));
        if position.skipped > 0 || !self.wanted.iter().any(|(pointer, _)| is_inside(pointer)) {
            position.skipped += 1;
            return;
        }
        position.containers.push(Container { pointer_length: position.pointer.len(), index: is_array.then_some(0) });
        position.expects_name = !is_array;
        position.step_to(if is_array { "0" } else { "" });
    }
}

impl Position {
    /// Adds to the current name or value, unless that is of no interest.
    fn keep(&mut self, bytes: &[u8]) {
        if self.skipped == 0 {
            self.token.extend_from_slice(&bytes[..bytes.len().min(MAX_TOKEN - self.token.len())]);
        }
    }

    /// Makes the pointer that of an item of the innermost container.
    fn step_to(&mut self, step: &str) {
        self.pointer.truncate(self.containers.last().map_or(0, |container| container.pointer_length));
        self.pointer.push('/');
        self.pointer.push_str(step);
    }

    fn next_item(&mut self) {
        match self.containers.last_mut().filter(|_| self.skipped == 0) {
            Some(Container { index: Some(index), .. }) => {
                *index += 1;
                let step = index.to_string();
                self.step_to(&step);
            }
            Some(_) => self.expects_name = true,
            None => {}
        }
    }

    fn close(&mut self) {
        if self.skipped > 0 {
            self.skipped -= 1;
        } else if let Some(container) = self.containers.pop() {
            self.pointer.truncate(container.pointer_length);
            self.expects_name = false;
        }
    }
}

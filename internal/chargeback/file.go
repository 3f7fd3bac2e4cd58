package chargeback

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// file is one month's records, a JSON object a line. It is read anew for each record, so that it may be moved away.
type file struct {
	path string
	// lines leaves out a last line that a crash or a full disk has cut short.
	lines []byte
}

func readMonth(dir string, t time.Time) (file, error) {
	path := filepath.Join(dir, t.Format("2006-01")+".jsonl")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return file{path: path, lines: text[:bytes.LastIndexByte(text, '\n')+1]}, err
}

// has cannot be misled by a value, in which a quote would be escaped.
func (f file) has(id string) bool {
	quoted, _ := json.Marshal(id)
	return bytes.Contains(f.lines, append([]byte(`{"id":`), quoted...))
}

// write adds a record to the month of its end, unless the attachment has one already.
func write(dir string, r Record) (repeated bool, err error) {
	current, err := readMonth(dir, r.End)
	if err != nil || current.has(r.ID) {
		return err == nil, err
	}
	// An earlier run of the daemon may have seen the same end in another month.
	for month := time.Date(r.Start.Year(), r.Start.Month(), 1, 0, 0, 0, 0, time.UTC); month.Before(time.Now()); month = month.AddDate(0, 1, 0) {
		if month.Year() == r.End.Year() && month.Month() == r.End.Month() {
			continue
		}
		if other, _ := readMonth(dir, month); other.has(r.ID) { // one that cannot be read must not hold up this month's
			return true, nil
		}
	}
	return false, current.add(r)
}

func (f file) add(r Record) error {
	line, err := json.Marshal(r)
	if err != nil {
		return err
	}
	out, err := create(f.path)
	if err != nil {
		return err
	}
	if err = out.Truncate(int64(len(f.lines))); err == nil {
		_, err = out.Write(append(line, '\n'))
	}
	if err = errors.Join(err, out.Sync(), out.Close()); err != nil || len(f.lines) > 0 {
		return err
	}
	dir := filepath.Dir(f.path)
	return errors.Join(syncDir(dir), syncDir(filepath.Dir(dir)))
}

// touch keeps the time as the file's own, which takes no space on a full disk.
func touch(path string) error {
	out, err := create(path)
	if err != nil {
		return err
	}
	now := time.Now()
	return errors.Join(os.Chtimes(path, now, now), out.Sync(), out.Close())
}

func create(path string) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

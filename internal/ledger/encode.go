package ledger

import (
	"bytes"
	"encoding/json"
	"slices"
)

const indent = "  "

// encoder writes what json.MarshalIndent would. Receipts are nearly all of a busy ledger, so it keeps their text.
type encoder struct {
	known []encodedReceipt
	text  []byte
}

type encodedReceipt struct {
	Receipt
	text []byte
}

// same relies on a receipt's attachments being only ever replaced.
func same(a, b Receipt) bool {
	return a.Request == b.Request && a.Digest == b.Digest && a.At.Equal(b.At) &&
		len(a.Attachments) == len(b.Attachments) && (len(a.Attachments) == 0 || &a.Attachments[0] == &b.Attachments[0])
}

func encodeReceipt(r Receipt) ([]byte, error) { return json.MarshalIndent(r, indent+indent, indent) }

// encode returns text that is good until the next call.
func (e *encoder) encode(state State) ([]byte, error) {
	receipts := state.Receipts
	if err := e.learn(receipts); err != nil {
		return nil, err
	}
	state.Receipts = make([]Receipt, min(1, len(receipts))) // a blank marks their place
	frame, err := json.MarshalIndent(state, "", indent)
	if err != nil {
		return nil, err
	}
	blank, _ := encodeReceipt(Receipt{}) // it spans lines, so no string can hold it
	before, after, _ := bytes.Cut(frame, blank)
	e.text = append(e.text[:0], before...)
	for i, r := range e.known {
		if i > 0 {
			e.text = append(e.text, ",\n"+indent+indent...)
		}
		e.text = append(e.text, r.text...)
	}
	e.text = append(append(e.text, after...), '\n')
	return e.text, nil
}

// learn makes known the text of these receipts and no others. They keep their order from call to call.
func (e *encoder) learn(receipts []Receipt) error {
	known, rest := make([]encodedReceipt, 0, len(receipts)), e.known
	for _, r := range receipts {
		if i := slices.IndexFunc(rest, func(old encodedReceipt) bool { return same(old.Receipt, r) }); i >= 0 {
			known, rest = append(known, rest[i]), rest[i+1:]
			continue
		}
		text, err := encodeReceipt(r)
		if err != nil {
			return err
		}
		known = append(known, encodedReceipt{r, bytes.Clone(text)}) // without the spare capacity
	}
	e.known = known
	return nil
}

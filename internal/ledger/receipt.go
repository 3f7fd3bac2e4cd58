package ledger

import (
	"slices"
	"time"
)

// A request happens only once for as long as its receipt is kept.
const (
	ReceiptAge  = time.Hour
	MaxReceipts = 256
)

// Receipt remembers a request, so that repeating it changes nothing.
type Receipt struct {
	Request string `json:"request"`
	// Digest is a hash of the method and its params. It is empty for a request that came from an annotation.
	Digest string    `json:"digest"`
	At     time.Time `json:"at"`
	// Attachments are those that the request changed, as they were then, without their device files and revocation.
	Attachments Attachments `json:"attachments,omitempty"`
}

// IsExpired reports whether the receipt can be dropped.
func (r Receipt) IsExpired() bool { return time.Since(r.At) > ReceiptAge }

// ReceiptOf returns the receipt of a request, if there is one.
func (s State) ReceiptOf(request string) (Receipt, bool) {
	if i := s.receiptIndex(request); i >= 0 {
		return s.Receipts[i], true
	}
	return Receipt{}, false
}

func (s State) receiptIndex(request string) int {
	return slices.IndexFunc(s.Receipts, func(r Receipt) bool { return r.Request == request })
}

// AddReceipt records that a request has changed the attachments.
func (s *State) AddReceipt(request, digest string, list Attachments) {
	if len(s.Receipts) >= MaxReceipts {
		// Receipts of annotations go first: tenants must not push out what an operator's retry relies on.
		i := max(0, slices.IndexFunc(s.Receipts, func(old Receipt) bool { return old.Digest == "" }))
		s.Receipts = slices.Delete(s.Receipts, i, i+1)
	}
	s.Receipts = append(s.Receipts, Receipt{Request: request, Digest: digest, At: time.Now().UTC().Truncate(time.Second)})
	s.UpdateReceipt(request, list)
}

// UpdateReceipt replaces the attachments of a request's receipt.
func (s *State) UpdateReceipt(request string, list Attachments) {
	if i := s.receiptIndex(request); i >= 0 {
		s.Receipts[i].Attachments = list.ForReceipt()
	}
}

// ForReceipt returns the attachments as a receipt keeps them. Receipts are most of the file, which is rewritten on every change.
func (list Attachments) ForReceipt() Attachments {
	list = slices.Clone(list)
	for i := range list {
		list[i].GPU.Files, list[i].GPU.Control, list[i].Revocation = nil, nil, Revocation{}
	}
	return list
}

// ForgetReceipt lets a request that was undone be tried again.
func (s *State) ForgetReceipt(request string) {
	s.Receipts = slices.DeleteFunc(s.Receipts, func(r Receipt) bool { return r.Request == request })
}

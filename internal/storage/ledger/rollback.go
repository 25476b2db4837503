package ledger

// Rollback is a volume's last rollback. It begins in the ledger and then in the label, and ends
// in the label and then in the ledger, so whichever is left keeps a half-written volume from being staged.
type Rollback struct {
	// Count says how many have begun on this copy, and ID names the last.
	Count int64  `json:"count,omitempty"`
	ID    string `json:"id,omitempty"`
	// To is the snapshot whose bytes the volume is getting, until it has ended.
	To string `json:"to,omitempty"`
	// Written says that they are all there, and synced.
	Written bool `json:"written,omitempty"`
}

// RollbackInDoubt replaces the To of a whole disk's rollback in a copy or a backup of a root. No snapshot has that name, so nothing overwrites a disk that may be in use again.
const RollbackInDoubt = "(in doubt)"

// Explains says whether a label can belong with this record. Otherwise the record is from an old
// ledger, and would have a half-written volume staged, or one that is in use again overwritten.
func (r Rollback) Explains(label Rollback) bool {
	if r.To == "" {
		return label.To == ""
	}
	return label.Count < r.Count || label.Count == r.Count && (label.To != "" || r.Written)
}

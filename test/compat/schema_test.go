package compat_test

import (
	"encoding/json"
	"slices"
	"strconv"
	"testing"

	"berth.io/berth/internal/testbed/schema"
)

func TestTheCRDsAreKept(t *testing.T) {
	s := surface{}
	for _, crd := range schema.CRDs(t) {
		s.addCRD(crd)
	}
	hold(t, "crds", s)
}

func TestTheChartsValuesAreKept(t *testing.T) {
	hold(t, "chart", chartSurface(t, schema.Chart(t, "values.schema.json"), schema.Chart(t, "values.yaml")))
}

func (s surface) addCRD(crd schema.CRD) {
	for _, version := range crd.Versions {
		if !version.Served {
			continue
		}
		name := version.Name + "/" + crd.Names.Kind
		s.add(name, "has the scope %s", crd.Scope)
		for _, word := range slices.Concat([]string{crd.Names.Plural, crd.Names.Singular}, crd.Names.ShortNames, crd.Names.Categories) {
			s.add(name, "answers to %s in %s", word, crd.Group)
		}
		for subresource := range version.Subresources {
			s.add(name, "has the subresource %s", subresource)
		}
		for _, field := range version.SelectableFields {
			s.add(name, "is selected by %s", field.JSONPath)
		}
		s.addSchema(name, version.Schema.OpenAPIV3Schema)
	}
}

func (s surface) addSchema(name string, root *schema.Node) {
	for path, n := range root.Walk(name) {
		for _, typ := range n.Types() {
			s.add(path, "admits the type %s", typ)
		}
		if n.Default != nil {
			s.add(path, "defaults to %s", n.Default)
		}
		if n.ListType != "" {
			s.add(path, "merges as %s %v", n.ListType, n.ListKeys)
		}
		for _, value := range n.Enum {
			s.add(path, "takes %s", value)
			s.add(path, listed)
		}
		s.addDemands(path, n)
	}
}

func (s surface) addDemands(path string, n *schema.Node) {
	for _, field := range n.Required {
		s.add(path, "must have %s", field)
	}
	for _, validation := range n.Validations {
		s.add(path, "must satisfy %s", validation.Rule)
	}
	for demand, text := range map[string]string{"match": n.Pattern, "have the format": n.Format} {
		if text != "" {
			s.add(path, "must %s %s", demand, text)
		}
	}
	if string(n.Additional) == "false" {
		s.add(path, "must have no other field")
	}
	for demand, bound := range map[string]*float64{
		"be at least": n.Minimum, "have a length of at least": n.MinLength, "count at least": n.MinItems,
		"be at most": n.Maximum, "have a length of at most": n.MaxLength, "count at most": n.MaxItems,
	} {
		if bound != nil {
			s.add(path, "must %s %s", demand, strconv.FormatFloat(*bound, 'f', -1, 64))
		}
	}
}

func chartSurface(t *testing.T, jsonSchema, values string) surface {
	s := surface{}
	s.addSchema("values", schema.Decode[*schema.Node](t, jsonSchema))
	s.addDefaults("values", schema.Decode[json.RawMessage](t, values))
	return s
}

func (s surface) addDefaults(path string, value json.RawMessage) {
	var fields map[string]json.RawMessage
	if json.Unmarshal(value, &fields) != nil || len(fields) == 0 {
		s.add(path, "defaults to %s", value)
	}
	for name, field := range fields {
		s.addDefaults(path+"."+name, field)
	}
}

func TestABreakOfACRDIsCaught(t *testing.T) {
	const source = `{group: berth.io, scope: Cluster, names: {kind: Pool, plural: pools, singular: pool}, versions: [{
		name: v1, served: true, subresources: {status: {}}, schema: {openAPIV3Schema: {type: object, required: [size], properties: {
		size: {type: integer, minimum: 1, maximum: 100}, name: {type: string},
		via: {type: array, items: {type: string, default: CSI, enum: [CSI, DRA]}}}}}}]}`
	judge(t, source, func(source string) surface {
		s := surface{}
		s.addCRD(schema.Decode[schema.CRD](t, source))
		return s
	}, []edit{
		{"name: {", "title: {", "v1/Pool.name is gone"},
		{"served: true", "served: false", "v1/Pool is gone"},
		{"Cluster", "Namespaced", "no longer has the scope Cluster"},
		{"status: {}", "", "no longer has the subresource status"},
		{"integer", "string", "size no longer admits the type integer"},
		{"[size]", "[size, name]", "now must have name"},
		{"100", "99", "now must be at most 99"},
		{"minimum: 1", "minimum: 2", "now must be at least 2"},
		{"[CSI, DRA]", "[CSI]", `via[] no longer takes "DRA"`},
		{"default: CSI", "default: DRA", `no longer defaults to "CSI"`},
		{"{type: string}", "{type: string, enum: [a]}", "name now must be one of"},
		{"{type: string}", "{type: string, pattern: a}", "name now must match a"},
		{"{type: string}", "{type: string, x-kubernetes-validations: [{rule: self != 'a'}]}", "name now must satisfy"},
		{"[size]", "[]", ""},
		{"minimum: 1, maximum: 100", "minimum: 0, maximum: 1000", ""},
		{"[CSI, DRA]", "[CSI, DRA, More]", ""},
		{", enum: [CSI, DRA]", "", ""},
		{"name: {", "more: {type: object, required: [a], properties: {a: {type: string, maxLength: 3}}}, name: {", ""},
	})
}

func TestABreakOfTheChartsValuesIsCaught(t *testing.T) {
	const source = `{schema: {properties: {agent: {properties: {root: {$ref: "#/definitions/path"}}}}, definitions: {path: {type: string}}},
		values: {agent: {root: /var/lib/berth}}}`
	judge(t, source, func(source string) surface {
		chart := schema.Decode[struct{ Schema, Values json.RawMessage }](t, source)
		return chartSurface(t, string(chart.Schema), string(chart.Values))
	}, []edit{
		{"/var/lib/berth", "/srv/berth", `values.agent.root no longer defaults to "/var/lib/berth"`},
		{"root: {$", "directory: {$", "values.agent.root no longer admits"},
		{"{type: string}", "{type: string, maxLength: 9}", "values.agent.root now must have a length of at most 9"},
		{"root: {$", "port: {type: integer}, root: {$", ""},
		{"root: /var", "port: 1, root: /var", ""},
	})
}
